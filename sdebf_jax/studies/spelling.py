"""One spelling for each formula, so that formulas can be compared as text.

A formula is multiplied out to a sum of terms. A term is a number times powers of factors, and a
factor is a name, a function's call, or anything else that cannot be multiplied out.
"""

import ast
import collections
import functools
import itertools

from sdebf_jax.model import formula

Factors = tuple[tuple[str, int], ...]  # each with its power, in alphabetical order
Terms = dict[Factors, float]

_MOST_TERMS = 256  # of a product that is multiplied out
_HIGHEST_POWER = 8  # likewise
_LONGEST = 10_000  # characters


def canonical(text: str) -> str:
    """A text that is the same however a formula is spaced, bracketed, ordered or multiplied out.

    What is not a formula, such as a drift's name, is returned as it is.

    >>> canonical("max(x - 1500, 0)^2 / 2") == canonical("0.5*max(0, -1.5e3+x)**2")
    True
    """
    try:
        parsed = formula.parse(text)
    except ValueError:
        return text
    try:
        spelling = _text(_terms(parsed.tree))
    except OverflowError:  # too long to multiply out
        spelling = ast.unparse(parsed.tree)
    # A formula that is seen to be linear in its coefficients has other sums and another prior.
    return spelling + (", linear" if parsed.linear else "")


def _terms(node: ast.expr) -> Terms:
    match node:
        case ast.Constant(value=int() | float() as value):
            return _number(value)
        case ast.UnaryOp(op=op, operand=operand):
            return _product(_number(-1 if isinstance(op, ast.USub) else 1), _terms(operand))
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _sum([*_terms(left).items(), *_terms(right).items()])
        case ast.BinOp(left=left, op=ast.Sub(), right=right):
            return _terms(ast.BinOp(left, ast.Add(), ast.UnaryOp(ast.USub(), right)))
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return _product(_terms(left), _terms(right))
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _product(_terms(left), _reciprocal(_terms(right)))
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            return _power(_terms(left), _terms(right))
        case ast.Call(func=ast.Name(id="sqrt"), args=[argument]):
            return _power(_terms(argument), _number(0.5))
        case ast.Call(func=ast.Name(id=name), args=arguments):  # max and min are symmetric
            return _factor(f"{name}({', '.join(sorted(_text(_terms(a)) for a in arguments))})")
    return _factor(ast.unparse(node))


def _number(value: float) -> Terms:
    return _sum([((), float(value))])


def _factor(text: str, power: int = 1) -> Terms:
    return {((text, power),): 1.0}


def _sum(terms: list[tuple[Factors, float]]) -> Terms:
    total: Terms = collections.defaultdict(float)
    for factors, number in terms:
        total[factors] += number
    return {factors: number for factors, number in total.items() if number}


def _product(left: Terms, right: Terms) -> Terms:
    if len(left) * len(right) > _MOST_TERMS:
        raise OverflowError
    terms = []
    for (these, a), (those, b) in itertools.product(left.items(), right.items()):
        powers = collections.Counter(dict(these))
        powers.update(dict(those))
        terms.append((tuple(sorted(pair for pair in powers.items() if pair[1])), a * b))
    return _sum(terms)


def _reciprocal(terms: Terms) -> Terms:
    if len(terms) != 1:
        return _factor(f"({_text(terms)})", -1)
    ((factors, number),) = terms.items()
    return {tuple((text, -power) for text, power in factors): 1 / number}


def _power(base: Terms, exponent: Terms) -> Terms:
    if set(exponent) == {()} and abs(times := exponent[()]) in range(_HIGHEST_POWER + 1):
        product = functools.reduce(_product, [base] * int(abs(times)))
        return product if times > 0 else _reciprocal(product)
    return _factor(f"({_text(base)})^({_text(exponent)})")


def _text(terms: Terms) -> str:
    written = (
        "*".join([f"{number:.14g}", *(f"{text}^{power}" for text, power in factors)])
        for factors, number in sorted(terms.items())
    )
    if len(text := " + ".join(written) or "0") > _LONGEST:
        raise OverflowError
    return text
