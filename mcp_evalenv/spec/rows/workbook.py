"""The rows of a sheet in an xlsx workbook, and its cells that are not text."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import coordinate_to_tuple

# The public reader gives either formulas or their values, and so cannot tell a blank from a formula without a value.
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from evalenv_common.fields import Field
from evalenv_common.model import as_written
from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import HEADER_SEARCH_ROWS, MEGABYTE, WORKBOOK_BYTES, WORKBOOK_PACKING
from mcp_evalenv.spec.nodes import error_at
from mcp_evalenv.spec.rows.notation import DIGITS_LOST
from mcp_evalenv.spec.rows.row_file import OLD_WORKBOOK, SAVE_AGAIN, Headings
from mcp_evalenv.spec.rows.spellings import CURRENCY, PLAIN_FORMS
from mcp_evalenv.spec.rows.table import PADDING, Grid, GridRow, known_headings
from mcp_evalenv.spec.values import MOMENTS, NUMERIC, BadValue

_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[[^\]]*\]|[_*].|(.)')
_EXACT_BELOW = 10**15
_GENERAL_DIGITS = 10

_MERGE = re.compile(rb"""mergeCell ref=["']([A-Z]{1,3}\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")
_NEVER_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')
_NEWLINE = re.compile(r"\r\n?")
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
# ECMA-376 18.8.30 leaves these ids to the reader's language: Chinese, Japanese, Korean or Thai. Each stands here as
# the parts that it shows in every one of them.
_LOCAL_FORMATS = dict.fromkeys([*range(27, 37), *range(50, 59), *range(71, 82)], "m")
_LOCAL_FORMATS |= dict.fromkeys((30, 31, 71, 72, 81), "y-m-d") | {77: "y-m-d h:mm"}
_LOCAL_FORMATS |= dict.fromkeys((32, 75), "h:mm") | dict.fromkeys((33, 76, 78, 79, 80), "h:mm:ss")


class SheetValue(NamedTuple):
    """A sheet's cell that is not text, with its number format."""

    value: Any
    """A number, a boolean, a date, a time, or the `BadValue` that says why there is none."""
    number_format: str = "General"

    def __str__(self) -> str:
        return str(as_written(self.value))

    @property
    def currency_signs(self) -> list[str]:
        return _currency_signs(self.number_format)

    def read(self, field: Field) -> Any:
        value = self.value
        if isinstance(value, BadValue):
            raise value
        if isinstance(value, bool):
            return value
        if isinstance(value, date | time | timedelta):
            return self._moment(field)
        if field.type in MOMENTS and not (isinstance(value, int) and len(str(value)) == len("20260325")):
            raise BadValue(f"expected a {field.type}, found the number {value}", "Format the cell as a date.")
        if field.type != "number" and not abs(value) < _EXACT_BELOW:
            raise BadValue(f"{value} may have lost digits, as a spreadsheet keeps only 15", DIGITS_LOST)
        if field.type == "text":
            return _as_displayed(_without_noise(value), self.number_format)
        if field.type in NUMERIC and field.type != "number":
            value = _rounded_as_shown(value, self.number_format, field.scale if field.type == "money" else 0)
        return int(value) if field.type != "number" and value == int(value) else value

    def _moment(self, field: Field) -> str:
        value, code = self.value, _codes(self.number_format).lower()
        if field.type in NUMERIC or (field.type in MOMENTS and not isinstance(value, date)):
            raise BadValue(f"the cell is formatted as a date or a time, and holds {value}", "Correct the cell.")
        if isinstance(value, timedelta):
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if seconds or "s" in code else "")
        if isinstance(value, time):
            return value.isoformat("auto" if value.second or "s" in code else "minutes")
        if field.type not in MOMENTS and not (("y" in code or "e" in code) and "d" in code):
            cause = f"the cell holds the date {value:%Y-%m-%d}, which a spreadsheet may have made of text like 3-4"
            raise BadValue(cause, "Format the column as text, and type the value again.")
        whole_day = isinstance(value, datetime) and value.time() == time() and "h" not in code
        return str((value.date() if whole_day else value).isoformat())


@lru_cache(maxsize=256)
def _currency_signs(number_format: str) -> list[str]:
    """Those of `[$€-407]`, `"USD"` or `$`. The `$` that opens a bracket is no dollar."""
    shown = re.sub(r"\[(?:\$([^\]-]*))?[^\]]*\]|[_*].", lambda found: found[1] or "", number_format.split(";")[0])
    return CURRENCY.findall(shown.replace("\\", "").translate(PLAIN_FORMS).upper())


def _without_noise(value: float) -> Decimal:
    """A spreadsheet shows 15 digits at most."""
    return Decimal(f"{value:.15g}")


def _rounded_as_shown(value: float, number_format: str, decimals: int) -> float:
    """Rounded to `decimals`, unless the cell shows a digit beyond them."""
    number, sections = _without_noise(value), _codes(number_format).split(";")
    code = sections[1] if value < 0 and sections[1:] else sections[0]
    if re.search(r"[0#]", code) and not re.search(r"/|[Ee][-+]", code):
        places = len(re.sub(r"[^0#?]", "", code.partition(".")[2])) + 2 * code.count("%")
    else:
        places = _GENERAL_DIGITS - len(str(abs(int(number))))
    shown = _rounded(number, min(max(places, decimals), 12))
    return float(shown) if shown == _rounded(shown, decimals) else value


def _rounded(number: Decimal, decimals: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)


def _codes(number_format: str) -> str:
    """A format without its literal text, colours and padding."""
    return "".join(bare for _, _, bare in _TOKEN.findall(number_format))


def _as_displayed(number: Decimal, number_format: str) -> str:
    """With the zeros and literal text of a format such as `00000`, `"INV-"0000` or `0.00`."""
    tokens = _TOKEN.findall(number_format.split(";")[0])
    code = "".join(bare for _, _, bare in tokens)
    if fixed := re.fullmatch(r"(0+)\.(0+)", code):
        padded = _rounded(number, min(len(fixed[2]), 12))
        return f"{padded:0{len(code)}f}" if padded == number else f"{number:f}"
    if number < 0 or number != int(number) or "0" not in code or re.search(r"[.,%?@/]|E[-+]", code):
        return f"{number:f}"
    digits, shown = list(str(int(number))), []
    places = sum(bare in ("0", "#") for _, _, bare in tokens)
    for quoted, escaped, bare in reversed(tokens):
        if bare not in ("0", "#"):
            shown.append(quoted or escaped or bare)
        elif places := places - 1:
            shown.append(digits.pop() if digits else bare.strip("#"))
        else:
            shown.append("".join(digits) or bare.strip("#"))
    return "".join(reversed(shown)).strip()


def workbook_grid(path: Path, name: str | None, headings: Headings) -> Grid:
    with _opened(path) as book:
        names = [sheet.title for sheet in book.worksheets]
        if name is None:
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet.title for sheet in visible if next(_sheet_records(book, sheet, {}), None)]
            if len(filled) > 1:
                filled = [title for title in filled if _names_a_field(book, book[title], headings)] or filled
            if len(filled) > 1:
                cause = f"several sheets have data: {listing([show(title) for title in filled])}"
                raise error_at(path, 1, cause, f"Name one beside `file`, as in `sheet: {show(filled[0])}`.")
            if not filled:
                raise error_at(path, 1, "no visible sheet has data", "To read a hidden one, name it with `sheet`.")
            name = filled[0]
    if not (found := [title for title in names if title.strip().casefold() == name.strip().casefold()]):
        raise error_at(path, 1, f"there is no sheet {show(name)}", suggestion(name, names, "Values for `sheet`"))
    title = name if name in names else found[0]
    return Grid(path, partial(_records, path, title), sheet=show(title))


def _names_a_field(book: Any, sheet: Any, headings: Headings) -> bool:
    top = islice(_sheet_records(book, sheet, {}), HEADER_SEARCH_ROWS)
    return any(known_headings(record.cells, headings) for record in top)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        if file.read(len(OLD_WORKBOOK)) == OLD_WORKBOOK:
            raise error_at(path, 1, "this is an old .xls workbook, or one with a password", SAVE_AGAIN)
        if not zipfile.is_zipfile(file):
            raise error_at(path, 1, "this is no xlsx workbook", "Save it again. If it is text, end its name in .csv.")
        try:
            _check_size(path, zipfile.ZipFile(file).infolist())
            with warnings.catch_warnings(action="ignore"):
                reader = _Reader(file, read_only=True, data_only=True, keep_links=False)
                reader.read()
            yield reader.wb
        except SpecError:
            raise
        except Exception as error:  # A damaged part fails in zlib, in the XML parser or anywhere in openpyxl.
            cause = f"the workbook is damaged, or is no xlsx file: {show(str(error))}"
            raise error_at(path, 1, cause, SAVE_AGAIN) from None


def _check_size(path: Path, parts: list[zipfile.ZipInfo]) -> None:
    """`zipfile` never unpacks more than a part declares."""
    size = sum(part.file_size for part in parts)
    if size > WORKBOOK_BYTES:
        limit = f"{WORKBOOK_BYTES // MEGABYTE} MB"
    elif size > max(16 * MEGABYTE, WORKBOOK_PACKING * path.stat().st_size):
        limit = f"{WORKBOOK_PACKING} times its size, as a zip bomb does"
    else:
        return
    cause = f"the workbook unpacks to {size // MEGABYTE:,} MB, past the limit of {limit}"
    raise error_at(path, 1, cause, "Save the rows as CSV.")


def _records(path: Path, name: str) -> Iterator[GridRow]:
    with _opened(path) as book:
        yield from _sheet_records(book, book[name], _merged_down(book[name]))


def _merged_down(sheet: Any) -> dict[tuple[int, int], int]:
    """The last row of each merged range, by its first cell. They stand after the rows, so are looked up first."""
    ranges, tail = {}, b""
    with sheet._get_source() as source:
        while chunk := source.read(MEGABYTE):
            for first, last_row in _MERGE.findall(tail + chunk):
                ranges[coordinate_to_tuple(first.decode())] = int(last_row)
            tail = chunk[-64:]
    return ranges


def _sheet_records(book: Any, sheet: Any, merged: dict[tuple[int, int], int]) -> Iterator[GridRow]:
    spanning: dict[int, tuple[int, Any]] = {}
    with sheet._get_source() as source:
        parser = _Parser(source, book, sheet)
        rows = parser.parse()
        while found := _quietly_next(rows):
            row, parsed = found
            parser.row_dimensions.clear()
            filled = {cell["column"]: cell["value"] for cell in parsed if cell["value"] != ""}
            if not filled:
                continue
            spanning |= {at: (merged[row, at], value) for at, value in filled.items() if (row, at) in merged}
            filled |= {at: value for at, (last_row, value) in spanning.items() if row <= last_row}
            yield GridRow(row, row, [filled.get(at, "") for at in range(1, max(filled) + 1)])


def _quietly_next(rows: Iterator[Any]) -> Any:
    """openpyxl warns of each feature that it would drop on saving."""
    with warnings.catch_warnings(action="ignore"):
        return next(rows, None)


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """openpyxl's own drops the escape of an underscore, after which `_x0009_` may be a tab or those letters."""
        package: Any = self.package
        if part := package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                for _, node in iterparse(source):
                    if node.tag == f"{{{SHEET_MAIN_NS}}}si" and (text := Text.from_tree(node)) is not None:
                        self.shared_strings.append(text.content)
                        node.clear()


class _Parser(WorkSheetParser):
    def __init__(self, source: Any, book: Any, sheet: Any) -> None:
        styles = enumerate(style.numFmtId for style in book._cell_styles)
        self._formats = {index: _LOCAL_FORMATS[number] for index, number in styles if number in _LOCAL_FORMATS}
        dates = {*book._date_formats, *self._formats}
        super().__init__(source, sheet._shared_strings, True, book.epoch, dates, book._timedelta_formats)
        self._sheet = sheet
        # Libraries that cannot calculate store 0 for each formula, and ask the next program to do it.
        settings = [name for name in book._archive.namelist() if name.endswith("/workbook.xml")]
        self._zero_is_unknown = any(_NEVER_CALCULATED.search(book._archive.read(name)) for name in settings)

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        value, style = cell["value"], cell["style_id"] or 0
        unknown = (value is None and element.get("t") != "str") or (self._zero_is_unknown and _is_zero(element))
        if unknown and element.find(FORMULA_TAG) is not None:
            mend = "Open the workbook in a spreadsheet program and save it, so that it is calculated."
            cell["value"] = SheetValue(BadValue("the cell has a formula, but no saved value", mend))
        elif cell["data_type"] == "e":
            cell["value"] = SheetValue(BadValue(f"the cell holds the error {value}", "Correct it, or clear it."))
        elif value is None or isinstance(value, str):
            cell["value"] = _NEWLINE.sub("\n", _unescaped(value or "")).strip(PADDING)
        else:
            if style not in self._formats:
                self._formats[style] = ReadOnlyCell(self._sheet, 1, 1, None, "n", style).number_format or "General"
            cell["value"] = SheetValue(value, self._formats[style])
        return cell


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    halves = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _is_zero(element: Any) -> bool:
    return bool(len(element) == 2 and element[1].text == "0" and element.get("t", "n") == "n")
