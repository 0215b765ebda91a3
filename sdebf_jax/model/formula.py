"""Drift formulas such as `tanh(b0 + b1*x)`: parsed against a whitelist, never run as Python."""

import ast
import dataclasses
import operator
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MAX_LENGTH = 500  # characters
MAX_DEPTH = 60
MAX_COEFFICIENTS = 12

FUNCTIONS: dict[str, tuple[Callable[..., jax.Array], int]] = {
    "abs": (jnp.abs, 1),
    "atan": (jnp.arctan, 1),
    "cos": (jnp.cos, 1),
    "cosh": (jnp.cosh, 1),
    "exp": (jnp.exp, 1),
    "log": (jnp.log, 1),
    "log1p": (jnp.log1p, 1),
    "max": (jnp.maximum, 2),
    "min": (jnp.minimum, 2),
    "sigmoid": (jax.nn.sigmoid, 1),
    "sin": (jnp.sin, 1),
    "sinh": (jnp.sinh, 1),
    "softplus": (jax.nn.softplus, 1),
    "sqrt": (jnp.sqrt, 1),
    "tan": (jnp.tan, 1),
    "tanh": (jnp.tanh, 1),
}
_OPERATORS: dict[type, Callable[..., jax.Array]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COEFFICIENT = re.compile(r"b(0|[1-9][0-9]?)")
_FREE, _LINEAR, _OTHER = range(3)  # how an expression depends on the coefficients


@dataclasses.dataclass(frozen=True)
class Formula:
    """A checked formula: b(x, beta), b(x) without coefficients, or b(x, beta, t) if it is timed.

    Equal texts share their code.
    """

    text: str
    size: int
    linear: bool  # in the coefficients
    timed: bool
    tree: ast.expr = dataclasses.field(compare=False, repr=False)

    def __call__(self, x: jax.Array, beta: Any = (), t: Any = None) -> jax.Array:
        x = jnp.asarray(x, jnp.result_type(x, float))
        if self.timed:
            if t is None:
                raise ValueError(
                    f"The formula {self.text!r} uses the time t, which has no place here."
                )
            x, t = jnp.broadcast_arrays(x, jnp.asarray(t, x.dtype))
        return jnp.broadcast_to(_evaluate(self.tree, x, beta, t), x.shape)


def parse(text: str) -> Formula:
    """Check a formula in x, t, b0, b1, ..., pi, numbers, `+ - * / ^ **` and `FUNCTIONS`."""
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"The drift formula has {len(text)} characters; the limit is {MAX_LENGTH}."
        )
    try:
        tree = ast.parse(text.strip().replace("^", "**"), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f"The drift formula {text!r} cannot be read ({error.args[0]}). "
            "Write it like 'tanh(b0 + b1*x)'."
        ) from None
    used: set[int] = set()
    dependence = _check(tree, used, depth=0)
    size = max(used, default=-1) + 1
    if size > MAX_COEFFICIENTS:
        raise ValueError(f"A drift formula may have at most {MAX_COEFFICIENTS} coefficients.")
    if skipped := sorted(set(range(size)) - used):
        raise ValueError(
            f"The drift formula {text!r} skips b{skipped[0]}. Number the coefficients from b0 up."
        )
    timed = any(isinstance(node, ast.Name) and node.id == "t" for node in ast.walk(tree))
    return Formula(text, size, dependence == _LINEAR, timed, tree)


def _check(node: ast.expr, used: set[int], depth: int) -> int:
    """Refuse anything off the whitelist, and say how `node` depends on the coefficients."""
    if depth > MAX_DEPTH:
        raise ValueError(f"The drift formula is nested more than {MAX_DEPTH} operations deep.")
    match node:
        case ast.Constant(value=int() | float() as value) if abs(value) < 1e300:
            return _FREE
        case ast.Name(id="x" | "t" | "pi"):
            return _FREE
        case ast.Name(id=name) if _COEFFICIENT.fullmatch(name):
            used.add(int(name[1:]))
            return _LINEAR
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _check(operand, used, depth + 1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            match op, _check(left, used, depth + 1), _check(right, used, depth + 1):
                case (_, first, second) if first == second == _FREE:
                    return _FREE
                case (ast.Add() | ast.Sub(), first, second) if first == second:
                    return first
                case (ast.Mult() | ast.Div(), first, second) if second == _FREE:
                    return first
                case (ast.Mult(), first, second) if first == _FREE:
                    return second
            return _OTHER
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in FUNCTIONS:
            if len(args) != FUNCTIONS[name][1]:
                raise ValueError(f"In a drift formula, {name} takes {FUNCTIONS[name][1]} value(s).")
            inner = [_check(argument, used, depth + 1) for argument in args]
            return _FREE if max(inner) == _FREE else _OTHER
    raise ValueError(
        f"{ast.unparse(node)!r} is not allowed in a drift formula. Use x, t, b0, b1, ..., pi, "
        f"numbers, + - * / ^ and the functions {', '.join(FUNCTIONS)}."
    )


def _evaluate(node: ast.expr, x: jax.Array, beta: jax.Array, t: jax.Array) -> jax.Array:
    def at(part: ast.expr) -> jax.Array:
        return _evaluate(part, x, beta, t)

    match node:
        case ast.Constant(value=int() | float() as value):
            return jnp.asarray(float(value), x.dtype)
        case ast.Name(id="x"):
            return x
        case ast.Name(id="t"):
            return t
        case ast.Name(id="pi"):
            return jnp.asarray(jnp.pi, x.dtype)
        case ast.Name(id=name):
            return beta[int(name[1:])]
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int() as n)) if n < 100:
            return at(left) ** n  # exact, and differentiable at negative states
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](at(left), at(right))
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](at(operand))
        case ast.Call(func=ast.Name(id=name), args=args):
            return FUNCTIONS[name][0](*map(at, args))
    raise TypeError(f"unchecked formula node {node!r}")
