"""Turn a column's cells, typed or text, into numbers or categories."""

import dataclasses
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sdebf_jax.data.batches import gather
from sdebf_jax.data.columns import Categories, Column

MISSING = (
    *("", "NA", "N/A", "N.A.", "NaN", "-NaN", "NaT", "NULL", "None", "<NA>", "missing", "\\N"),
    *(".", "..", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?"),
    *("#N/A", "#NA", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NULL!", "#NAME?"),
)
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
OTHER_MARK = {".": ",", ",": "."}
# "12 kg" or "<5": with more levels than this, such a column is a measurement and not a category.
QUANTITY, MAX_QUANTITY_LEVELS = r"^[^\pL\d]*\d[\d.,]*\D{0,6}$", 10


@dataclasses.dataclass(frozen=True)
class Notation:
    """How a table writes its cells.

    Attributes:
        first_row: The number by which messages call the first row.
        decimal: The decimal mark, if the user named it.
        marks_seen: The decimal marks that the table shows beyond doubt. They settle "1,234".
        missing: Further values that stand for a missing one.
    """

    first_row: int = 0
    decimal: str | None = None
    marks_seen: str = ""
    missing: tuple[str, ...] = ()

    def sentinels(self) -> list[float]:
        """Those of `missing` that are numbers."""
        words = (word.replace(",", ".") for word in self.missing)
        return [float(word) for word in words if re.match(number_pattern(".", grouped=False), word)]


def number_pattern(mark: str, *, grouped: bool = True) -> str:
    """A regular expression for a number with this decimal mark, and perhaps grouped thousands."""
    groups = rf"[1-9]\d{{0,2}}(?:[{OTHER_MARK[mark]} ']\d{{3}})+(?:[{mark}]\d*)?|" * grouped
    return rf"(?i)^[-+]?(?:{groups}(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:e[-+]?\d+)?|inf|infinity)$"


def marks_in(cells: pa.Array) -> str:
    """The decimal marks of those cells that can be read in one way only."""
    point, comma = (matches(tidy(cells), number_pattern(mark)) for mark in ".,")
    return "." * bool((point & ~comma).any()) + "," * bool((comma & ~point).any())


def to_arrow(values: Any) -> pa.ChunkedArray:
    """A NumPy, pandas, Polars or Arrow column as Arrow. Mixed types become text."""
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            import pandas as pd

            values = pa.array(pd.array(values, dtype="string"))
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def is_text(cells: pa.ChunkedArray) -> bool:
    """Whether a column holds strings."""
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def tidy(text: Any) -> Any:
    """Text without the differences that nobody sees: outer spaces, widths, composed accents."""
    text = text.cast(pa.large_string())
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        encoded = pc.dictionary_encode(to_arrow(text).combine_chunks())
        levels = [unicodedata.normalize("NFKC", s) for s in encoded.dictionary.to_pylist()]
        text = pa.array(levels, pa.large_string()).take(encoded.indices)
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    return pc.utf8_trim_whitespace(text)


def without(text: Any, words: tuple[str, ...]) -> Any:
    """Text with these words, in any case, turned into nulls."""
    listed = pa.array([word.lower() for word in words], pa.large_string())
    return pc.if_else(pc.is_in(pc.ascii_lower(text), listed), None, text)


def matches(text: Any, pattern: str) -> np.ndarray:
    """Whether each cell matches a regular expression. A null does not."""
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def numbers(cells: pa.ChunkedArray, name: str, notation: Notation, remedy: str = "") -> np.ndarray:
    """A float64 column, with NaN where a value is missing."""
    if is_text(cells):
        cells = _parse(without(tidy(cells), MISSING + notation.missing), name, notation, remedy)
    elif pa.types.is_temporal(cells.type) or pa.types.is_nested(cells.type):
        raise ValueError(f"Column {name!r} must hold numbers, but holds {cells.type}.")
    values = np.asarray(pc.cast(cells, pa.float64(), safe=False))
    for sentinel in notation.sentinels():
        stored = np.float32(sentinel) if cells.type == pa.float32() else sentinel
        values = np.where(values == stored, np.nan, values)
    return values


def labels(cells: pa.ChunkedArray, missing: tuple[str, ...] = ()) -> Categories:
    """Labels, in an order that does not depend on that of the rows: a, b, s1, s2, s10."""
    codes, levels = encode(cells)
    keys = {}
    if not pa.types.is_integer(levels.type):
        if pa.types.is_floating(levels.type):
            levels = pc.if_else(pc.is_nan(levels), None, levels)
        levels = without(tidy(levels), ("", *missing))
        numbered = pc.not_equal(pc.ascii_rtrim(levels, "0123456789"), levels)
        keys["width"] = pc.if_else(numbered, pc.binary_length(levels), 0)
    keys["label"] = levels
    order = pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys])
    order = order[: len(levels) - levels.null_count]
    ordered = levels.take(order)
    new = np.ones(len(ordered), bool)
    new[1:] = np.asarray(pc.not_equal(ordered[1:], ordered[:-1]))
    rank = np.full(len(levels) + 1, -1, np.int32)
    rank[np.asarray(order)] = np.cumsum(new) - 1
    return Categories(gather(rank, codes), np.asarray(ordered.filter(new)))


def encode(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each cell's position among the distinct values (-1 for a null), and those values."""
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    encoded = pc.dictionary_encode(cells).combine_chunks()
    levels = encoded.dictionary
    if isinstance(levels.type, pa.BaseExtensionType):  # pandas' intervals and periods
        levels = pa.array(levels.to_pandas().astype(str))
    return np.asarray(encoded.indices.cast(pa.int32()).fill_null(-1)), levels


def category(cells: pa.ChunkedArray, notation: Notation) -> Categories:
    """A categorical covariate. "None" is a level, as of a treatment."""
    usual = (word for word in MISSING if word != "None")
    return labels(cells, (*usual, *notation.missing, *map(str, notation.sentinels())))


def covariate(cells: pa.ChunkedArray, name: str, notation: Notation) -> Column:
    """Numbers if any cell is one, 0 and 1 for booleans, and otherwise categories."""
    if not is_text(cells):
        return numbers(cells, name, notation)
    remedy = f" If it holds categories, say so with --categorical {name}."
    either = f"{number_pattern('.')}|{number_pattern(',')}"
    if matches(tidy(cells[:100]), either).any():
        return numbers(cells, name, notation, remedy)

    column = category(cells, notation)
    levels = pa.array(column.levels, pa.large_string())
    words = [level.casefold() for level in column.levels]
    if all(word in BOOLEANS for word in words):
        return np.array([*(BOOLEANS[word] for word in words), np.nan])[column.codes]
    if matches(levels, either).any() or matches(levels, QUANTITY).sum() > MAX_QUANTITY_LEVELS:
        return numbers(cells, name, notation, remedy)
    spellings: dict[str, int] = {}
    for code, word in enumerate(words):
        if (other := spellings.setdefault(word.rstrip("."), code)) != code:
            one, two = (
                f"{column.levels[k]!r} (row {(column.codes == k).argmax() + notation.first_row})"
                for k in (other, code)
            )
            raise ValueError(
                f"Column {name!r} has both {one} and {two}. Spell them alike, or keep them apart "
                f"with --categorical {name}."
            )
    return column


def _parse(text: Any, name: str, notation: Notation, remedy: str) -> Any:
    if "," not in (notation.decimal or notation.marks_seen):
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            pass

    def cell(where: np.ndarray) -> str:
        row = int(where.argmax())
        return f"Column {name!r} has {text[row].as_py()[:40]!r} at row {row + notation.first_row}"

    present = np.asarray(pc.is_valid(text))
    faults = {m: present & ~matches(text, number_pattern(m)) for m in notation.decimal or ".,"}
    marks = [mark for mark, fault in faults.items() if not fault.any()]
    if not marks:
        raise ValueError(
            f"{cell(min(faults.values(), key=np.count_nonzero))}, which is not a number. Correct "
            f"it, or list it with --missing if it marks a missing value.{remedy}"
        )
    if len(marks) == 2 and (doubtful := matches(text, "[.,]")).any():
        commas = matches(text, ",").any()
        if len(notation.marks_seen) != 1 or (notation.marks_seen == "," and not commas):
            raise ValueError(
                f"{cell(doubtful)}, whose mark could set off decimals or thousands. Settle it with "
                "--decimal . or --decimal ,"
            )
        marks = [notation.marks_seen]
    digits = pc.replace_substring_regex(text, f"[{OTHER_MARK[marks[0]]} ']", "")
    return pc.replace_substring(digits, ",", ".").cast(pa.float64())
