"""Plain-text tables."""

from collections.abc import Iterable, Sequence

from sdebf_jax.wording import printable


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Lay out a table. `align` has "<" or ">" for each column; the rest are aligned right.

    >>> print(table(["model", "p"], [["night", "0.75"], ["-", "0.25"]], "<"))
    model     p
    night  0.75
    -      0.25
    """
    cells = [[printable(cell) for cell in row] for row in [headers, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = list(zip(align.ljust(len(widths), ">"), widths, strict=True))
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, (side, width) in zip(row, layout, strict=True)
        ).rstrip()
        for row in cells
    )
