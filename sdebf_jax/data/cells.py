"""Turn a column's cells, typed or text, into numbers or categories."""

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sdebf_jax.data import batches
from sdebf_jax.data.columns import Categories, Column

MISSING = (
    *("", "NA", "N/A", "N.A.", "NaN", "-NaN", "NaT", "NULL", "None", "<NA>", "missing", "\\N"),
    *(".", "..", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?"),
    *("#N/A", "#NA", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NULL!", "#NAME?"),
)
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
OTHER_MARK = {".": ",", ",": "."}
# By decimal mark, a number with or without grouped thousands.
NUMBERS = {
    mark: rf"(?i:^[-+]?(?:[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+(?:[{mark}]\d*)?"
    rf"|(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:e[-+]?\d+)?|inf|infinity)$)"
    for mark, other in OTHER_MARK.items()
}
NUMBER = "|".join(NUMBERS.values())
SENTINEL = r"(?i)[-+]?(\d*\.?\d+(e[-+]?\d+)?|inf)"
# "12 kg" or "<5": with more levels than this, such a column is a measurement and not a category.
QUANTITY, MAX_QUANTITY_LEVELS = r"^[^\pL\d]*\d[\d.,]*\D{0,6}$", 10


@dataclasses.dataclass(frozen=True)
class Notation:
    """How a table writes its cells.

    Attributes:
        first_row: The number by which messages call the first row.
        decimal: The decimal mark, if the user named it.
        marks_seen: The decimal marks that the table shows. They settle "1,234".
        missing: Further values that stand for a missing one.
    """

    first_row: int = 0
    decimal: str | None = None
    marks_seen: str = ""
    missing: tuple[str, ...] = ()

    def sentinels(self) -> list[float]:
        """Those of `missing` that are numbers."""
        words = (word.replace(",", ".") for word in self.missing)
        return [float(word) for word in words if re.fullmatch(SENTINEL, word)]

    def cell(self, name: str, text: Any, faulty: np.ndarray) -> str:
        """Name the first faulty cell of a column."""
        row = int(faulty.argmax())
        return f"Column {name!r} has {str(text[row])[:40]!r} at row {row + self.first_row}"


def to_arrow(values: Any) -> pa.ChunkedArray:
    """A NumPy, pandas, Polars or Arrow column as Arrow. Mixed and unusual types become text."""
    levels = getattr(getattr(values, "dtype", None), "categories", None)
    if isinstance(levels, pd.PeriodIndex | pd.IntervalIndex):
        values = values.astype(levels.dtype if isinstance(levels, pd.PeriodIndex) else object)
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            values = pa.array(pd.array(values, dtype="string"))
    column = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if isinstance(kind, pa.BaseExtensionType) or "binary" in str(kind):
        # pandas' periods and intervals, UUIDs and bytes
        if "pandas.period" in str(kind):
            return to_arrow(column.to_pandas().dt.start_time)
        objects = column.to_pandas() if "pandas." in str(kind) else column.to_pylist()
        return to_arrow(pd.Series(objects, dtype=object).map(_written, na_action="ignore"))
    return column.cast(pa.string()) if kind in (pa.null(), pa.string_view()) else column


def _written(cell: object) -> str:
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def holds_text(values: Any) -> bool:
    """Whether a column holds strings."""
    kind = to_arrow(values).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string())


def typed(values: Any, kind: Any) -> np.ndarray:
    """Which cells of a column of mixed types are of this type already, and need no parsing."""
    if getattr(values, "dtype", None) != np.dtype(object):
        return np.zeros(len(values), bool)
    missing = np.asarray(pd.isna(values))
    return np.array([isinstance(cell, kind) for cell in values], bool) & ~missing


def blanked(values: Any, *masks: np.ndarray) -> Any:
    """A column with the rows of each mask missing."""
    for mask in masks:
        if getattr(values, "dtype", None) == np.dtype(object):
            values = np.where(mask, None, values)
        else:
            values = to_arrow(values).take(pa.array(np.arange(len(mask)), mask=mask))
    return values


def present(text: Any, missing: tuple[str, ...] = MISSING) -> Any:
    """Text with nulls for these words, and without outer spaces or variant forms of letters."""
    text = text.cast(pa.large_string())
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        encoded = pc.dictionary_encode(to_arrow(text).combine_chunks())
        levels = [unicodedata.normalize("NFKC", s) for s in encoded.dictionary.to_pylist()]
        text = pa.array(levels, pa.large_string()).take(encoded.indices)
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    text = pc.utf8_trim_whitespace(text)
    listed = pa.array([word.lower() for word in missing], pa.large_string())
    return pc.if_else(pc.is_in(pc.ascii_lower(text), listed), None, text)


def is_number(cell: str) -> bool:
    """Whether one cell is a number, under either decimal mark."""
    return bool(re.match(NUMBER, cell.strip()))


def commented(mark: str) -> str:
    """A regular expression for text that starts with a mark. C marks C10, but not Control."""
    return f"^{mark}(?:[^A-Za-z]|$)" if mark.isalpha() else f"^{re.escape(mark)}"


def is_present(text: Any) -> Any:
    """Whether each cell of text has a value."""
    return present(text).is_valid()


def first_cells(values: Any, count: int) -> list[str]:
    """The top of a column as text, with "" where a value is missing."""
    top = [None if cell is None else str(cell) for cell in to_arrow(values)[:count].to_pylist()]
    return present(pa.array(top, pa.string())).fill_null("").to_pylist()


def where(text: Any, test: Callable[[Any], Any]) -> np.ndarray:
    """Whether each cell passes a test. A null does not."""
    if not pa.types.is_dictionary(text.type):
        return np.asarray(test(text).fill_null(False))
    if not any(where(chunk.dictionary, test).any() for chunk in text.chunks):
        return np.zeros(len(text), bool)
    return where(text.cast(pa.large_string()), test)


def matches(text: Any, pattern: str) -> np.ndarray:
    """Whether each cell matches a regular expression. A null does not."""
    return where(text, lambda cells: pc.match_substring_regex(cells, pattern))


def encode(values: Any) -> tuple[np.ndarray, pa.Array]:
    """Each cell's position among the distinct values (-1 for a null), and those values."""
    encoded = pc.dictionary_encode(to_arrow(values)).combine_chunks()
    return np.asarray(encoded.indices.cast(pa.int32()).fill_null(-1)), encoded.dictionary


def numbers(values: Any, name: str, notation: Notation, remedy: str = "") -> np.ndarray:
    """A float64 column, with NaN where a value is missing."""
    if isinstance(values, np.ndarray) and values.dtype == np.float64 and not notation.missing:
        return values
    column = to_arrow(values)
    if pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
        raise ValueError(f"Column {name!r} must hold numbers, but holds {column.type}.")
    if not holds_text(column):
        floats = np.asarray(pc.cast(column, pa.float64(), safe=False))
    elif (known := typed(values, int | float | np.number)).any():
        floats = _parse(blanked(column, known), name, notation, remedy)
        floats[known] = np.asarray(values)[known]
    else:
        floats = _parse(column, name, notation, remedy)
    for sentinel in notation.sentinels():
        stored = np.float32(sentinel) if column.type == pa.float32() else sentinel
        floats = np.where(floats == stored, np.nan, floats)
    return floats


def cast(
    text: Any, kind: pa.DataType, missing: tuple[str, ...] = MISSING, mark: str = "."
) -> np.ndarray:
    """Convert text on every core. Raises `pyarrow.ArrowInvalid` if any cell does not fit."""
    converted = np.empty(len(text), "M8[us]" if pa.types.is_timestamp(kind) else np.float64)

    def convert(part: Any) -> Any:
        if mark != ".":  # a point is then not a decimal mark, and must fail
            part = pc.replace_substring(part, ".", "?")
        return (pc.replace_substring(part, ",", ".") if mark == "," else part).cast(kind)

    def fill(start: int, stop: int) -> None:
        try:
            converted[start:stop] = convert(text[start:stop])
        except pa.ArrowInvalid:
            converted[start:stop] = convert(present(text[start:stop], missing))

    fill(0, min(len(text), 100))  # a cast that fails is slow
    batches.for_rows(fill, len(text))
    return converted


def _parse(text: Any, name: str, notation: Notation, remedy: str) -> np.ndarray:
    missing = MISSING + notation.missing
    with contextlib.suppress(pa.ArrowInvalid):  # most columns have the table's mark and no other
        return cast(text, pa.float64(), missing, notation.decimal or notation.marks_seen or ".")
    text = present(text, missing)
    mark = _decimal_mark(text, name, notation, remedy)
    digits = pc.replace_substring_regex(text, f"[{OTHER_MARK[mark]} ']", "")
    return cast(digits, pa.float64(), mark=mark)


def _decimal_mark(text: Any, name: str, notation: Notation, remedy: str) -> str:
    """The one mark under which every cell is a number."""
    filled = np.asarray(text.is_valid())
    faults = {mark: filled & ~matches(text, NUMBERS[mark]) for mark in notation.decimal or ".,"}
    marks = [mark for mark, fault in faults.items() if not fault.any()]
    if not marks:
        raise ValueError(
            f"{notation.cell(name, text, min(faults.values(), key=np.count_nonzero))}, which is "
            f"not a number. Correct it, or list it with --missing if it marks a missing value."
            f"{remedy}"
        )
    if len(marks) == 1 or not (doubtful := matches(text, "[.,]")).any():
        return marks[0]
    if notation.marks_seen == "." or (notation.marks_seen == "," and matches(text, ",").any()):
        return notation.marks_seen
    raise ValueError(
        f"{notation.cell(name, text, doubtful)}, whose mark could set off decimals or thousands. "
        "Name the decimal mark with --decimal . or --decimal ,"
    )


def marks_in(sample: list[str]) -> str:
    """The decimal marks of those cells that can be read in one way only."""
    text = present(pa.array(sample, pa.string()))
    readable = {mark: matches(text, pattern) for mark, pattern in NUMBERS.items()}
    return "".join(mark for mark in ".," if (readable[mark] & ~readable[OTHER_MARK[mark]]).any())


def labels(values: Any, name: str, missing: tuple[str, ...] = ()) -> Categories:
    """Labels, in an order that does not depend on that of the rows: a, b, s1, s2, s10."""
    column = to_arrow(values)
    if pa.types.is_nested(column.type):
        raise ValueError(f"Column {name!r} must hold labels, but holds {column.type}.")
    codes, levels = encode(column)
    keys = {}
    if not pa.types.is_integer(levels.type):
        if pa.types.is_floating(levels.type):
            levels = pc.if_else(pc.is_nan(levels), None, levels)
        levels = present(levels, ("", *missing))
        numbered = pc.not_equal(pc.ascii_rtrim(levels, "0123456789"), levels)
        keys["width"] = pc.if_else(numbered, pc.binary_length(levels), 0)
    keys["label"] = levels
    ordered = pc.unique(pa.table(keys).sort_by([(key, "ascending") for key in keys])["label"])
    ordered = ordered.drop_null()
    rank = np.append(pc.index_in(levels, ordered).fill_null(-1), np.int32(-1))
    return Categories(batches.gather(rank, codes), np.asarray(ordered))


def category(values: Any, name: str, notation: Notation) -> Categories:
    """A categorical covariate. "None" is a level, as of a treatment."""
    usual = (word for word in MISSING if word != "None")
    return labels(values, name, (*usual, *notation.missing, *map(str, notation.sentinels())))


def covariate(values: Any, name: str, notation: Notation) -> Column:
    """Numbers if any cell is one, 0 and 1 for booleans, and otherwise categories."""
    remedy = f" If it holds categories, say so with --categorical {name}."
    if not holds_text(values) or any(map(is_number, first_cells(values, 100))):
        return numbers(values, name, notation, remedy)
    column = category(values, name, notation)
    levels = pa.array(column.levels, pa.large_string())
    words = [level.casefold() for level in column.levels]
    if all(word in BOOLEANS for word in words):
        return np.array([*(BOOLEANS[word] for word in words), np.nan])[column.codes]
    if matches(levels, NUMBER).any() or matches(levels, QUANTITY).sum() > MAX_QUANTITY_LEVELS:
        return numbers(values, name, notation, remedy)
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
