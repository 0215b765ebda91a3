"""Users' names and counts, as messages and tables quote them."""

import contextlib
import difflib
import math
from collections.abc import Iterable, Iterator, Sequence


def fold(name: object) -> str:
    """The form in which names are compared: no case, and no spaces at either end.

    A leading apostrophe, which keeps a name as text in a spreadsheet, does not count either.
    """
    return " ".join(str(name).split()).removeprefix("'").casefold()


def find(name: str, names: Iterable[str], kind: str = "column") -> str:
    """The one of `names` that `name` refers to.

    >>> find("rain", ["Wind", " Rain"])
    ' Rain'
    """
    names = list(names)
    matches = [n for n in names if n == name] or [n for n in names if fold(n) == fold(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"{len(matches)} {kind}s are named {name!r}. Rename all but one.")
    known = {fold(n): n.strip() for n in names if n.strip()}
    nearest = difflib.get_close_matches(fold(name), known, n=1)
    hint = f" Did you mean {known[nearest[0]]!r}?" if nearest else ""
    listing = f"The {kind}s are {some(known.values(), 30)}." if known else "There are none."
    raise ValueError(f"There is no {kind} named {name!r}.{hint} {listing}")


def some(values: Iterable[object], limit: int = 5) -> str:
    """The first few values, quoted for a message."""
    shown = [repr(str(value)[:40]) for value in values]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def listed(items: Sequence[str]) -> str:
    """The items as a sentence lists them.

    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def figures(value: float, spread: float = math.inf) -> str:
    """Three significant figures, or more if the value is large beside its spread.

    >>> figures(1234.5), figures(2 / 3), figures(1013.257, spread=8)
    ('1230', '0.667', '1013.3')
    """
    size = abs(value) / spread if spread > 0 else 0
    digits = 3 + int(math.log10(size)) if 1 < size < math.inf else 3
    return f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"


def tally(counts: dict[str, int], noun: str) -> str:
    """Counts by reason, in words.

    >>> tally({"state missing": 2, "repeated": 1}, "row")
    '2 rows left out (state missing), 1 row left out (repeated)'
    """
    return ", ".join(f"{counted(n, noun)} left out ({why})" for why, n in counts.items())


def counted(count: int, noun: str) -> str:
    """A count and its noun.

    >>> counted(1, "row"), counted(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(value: object) -> str:
    """Text that cannot break a line or steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Put this place, if there is one, in front of the message of any `ValueError`."""
    try:
        yield
    except ValueError as error:
        if not place:
            raise
        raise ValueError(f"{place}: {error}") from None
