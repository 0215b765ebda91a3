"""Which functions of the state are our own, and so known to be plain elementwise arithmetic.

A CPU runs a loop up to twice as fast when XLA compiles it to one native function, but XLA
aborts the interpreter on some operations there. So only loops that call nothing else are compiled
that way.
"""

from typing import Any

import jax
from jax.tree_util import Partial

from sdebf_jax.model import bases, diffusions, families, formula

_FUNCTIONS = (
    families.polynomial,
    families.logistic,
    families.gompertz,
    families.double_well,
    families.hinges,
    families.natural_spline,
    families.michaelis_menten,
    families.free_hinges,
    families.combine,
    families.unit_responses,
    bases.orthonormal_polynomials,
    bases.whitened,
    diffusions.flat,
    diffusions.identity,
    diffusions.raised,
    *(function for function, _ in formula.FUNCTIONS.values()),
)


def built_in(tree: Any) -> bool:
    """Whether each function in a pytree is a built-in family, a formula or one that formulas use.

    The functions are the tree's `Partial`s, and those bound as their arguments.
    """
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Partial))
    return all(
        _listed(leaf.func) and built_in((leaf.args, leaf.keywords))
        for leaf in leaves
        if isinstance(leaf, Partial)
    )


def _listed(function: Any) -> bool:
    if type(function) is families.Elementwise:
        return _listed(function.function)
    return type(function) is formula.Formula or any(function is known for known in _FUNCTIONS)
