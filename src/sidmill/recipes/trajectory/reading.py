"""From a file of tracks, or a folder of them, to recordings.

Text is read a block at a time, and not as a whole table: the largest file has 300 million cells, of which a quarter are
wanted.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl

from sidmill.errors import InputError, listed, quoted
from sidmill.recipes.trajectory.tracks import MAX_LANE, PEDESTRIANS, VEHICLES, Layout, Recording
from sidmill.recipes.trajectory.units import NGSIM_RATE, clock_rate, in_metres
from sidmill.tables import limits
from sidmill.tables.columnar import PARQUET
from sidmill.tables.delimited import BLANKS, split_line, split_rows
from sidmill.tables.formats import read_table
from sidmill.tables.names import plain
from sidmill.tables.rows import HEADER_WITHIN, Shape, to_blocks
from sidmill.tables.table import Layout as TableLayout
from sidmill.tables.table import first, readable

log = logging.getLogger("sidmill")


TABLES = (*PARQUET, ".xlsx")
MAX_ROWS = 50_000_000
MAX_COORDINATE = 1e8
BLOCK_ROWS = 100_000
PADDING = ' \t\r\n\xa0"'  # around a cell; quotes are left on it where white space separates
SEPARATORS = (";", "\t", ",", "|", BLANKS)

NAMES: dict[Layout, dict[str, tuple[str, ...]]] = {
    VEHICLES: {
        "agent": ("Vehicle_ID",),
        "frame": ("Frame_ID",),
        "x": ("Local_X",),
        "y": ("Local_Y",),
        "time": ("Global_Time",),
        "location": ("Location",),
        "lane": ("Lane_ID", "lane"),
    },
    PEDESTRIANS: {
        "agent": ("agent", "agent_id", "ped", "ped_id", "pedestrian", "pedestrian_id", "person_id", "track_id", "id"),
        "frame": ("frame", "frame_id", "frame_number"),
        "x": ("x", "pos_x"),
        "y": ("y", "pos_y"),
    },
}
REQUIRED = ("frame", "agent", "x", "y")
_KNOWN = {plain(name) for roles in NAMES.values() for names in roles.values() for name in names}
_WITH_UNIT = re.compile(r"(.*[xy])(?:in)?(?:(?P<m>m|meters?|metres?)|(?P<ft>ft|feet))")  # a plain `Local_X (m)`
_NGSIM = {"agent": 0, "frame": 1, "time": 3, "x": 4, "y": 5, "lane": 13}
BY_WIDTH = {
    4: (PEDESTRIANS, {"frame": 0, "agent": 1, "x": 2, "y": 3}),
    18: (VEHICLES, _NGSIM),
    24: (VEHICLES, _NGSIM),
    25: (VEHICLES, {**_NGSIM, "location": 24}),
}
EXPECTED = "ETH/UCY has 4 columns (frame, agent, x, y), and NGSIM has 18, 24 or 25 (Vehicle_ID, Frame_ID, ...)."


@dataclass(frozen=True)
class TrackFile:
    layout: Layout
    rows: pl.DataFrame  # number, agent, frame, x, y, and for vehicles perhaps time, location and lane
    place: Callable[[int], str]  # from a row's number to words such as "line 812"
    unit: str | None  # as the columns name it


def read_rows(path: Path) -> TrackFile:
    with readable(path):
        if path.suffix.lower() in TABLES:
            return _read_table(path)
        limits.check_text_size(path, path.stat().st_size)
        try:
            with path.open(encoding="utf-8-sig") as text:
                return _read_text(text, path)
        except UnicodeError:
            raise InputError(f"{path}: this is not UTF-8 text. Unpack it, or save it as UTF-8.") from None


def _read_table(path: Path) -> TrackFile:
    table = read_table(path, TableLayout(_KNOWN, usual=_KNOWN))
    limits.check_count(path, table.height, MAX_ROWS, "rows")
    layout, columns, unit = _layout_from_header(table.columns, path)
    cells = pl.DataFrame({role: table.column(table.columns[index]) for role, index in columns.items()})
    blocks = cells.with_row_index("number").iter_slices(BLOCK_ROWS)
    return TrackFile(layout, pl.concat(_parse_numbers(block, path, table.place) for block in blocks), table.place, unit)


def _read_text(text: TextIO, path: Path) -> TrackFile:
    head = list(islice(text, HEADER_WITHIN))
    start, separator, top = _first_row(head, path)
    if skipped := [line.strip() for line in head[:start] if plain(line)]:
        log.warning(f"{path}: skipped {len(skipped)} line(s) above line {start + 1}, from {quoted(skipped[0])}.")
    if _is_header(top):
        layout, columns, unit = _layout_from_header(top, path)
    elif len(top) in BY_WIDTH:
        (layout, columns), unit = BY_WIDTH[len(top)], None
        if layout == PEDESTRIANS and separator == "\t":  # no cell may be empty, so tabs and spaces can mix
            separator = BLANKS
    else:
        raise InputError(f"{path}, line {start + 1}: {len(top)} columns and no header. {EXPECTED}")

    place, header = "line {}".format, top if _is_header(top) else []
    rows = split_rows(text, start + bool(header), separator, len(top), path, skipinitialspace=True)
    blocks, count = [], 0
    for cells in to_blocks(rows, columns, Shape(len(top), limits.MAX_COLUMNS, header, place(start + 1)), path):
        limits.check_count(path, count := count + len(cells), MAX_ROWS, "rows or more")
        blocks.append(_parse_numbers(cells.select(pl.last().alias("number"), *columns), path, place))
    if not count:
        raise InputError(f"{path}: the file has no rows of data.")
    return TrackFile(layout, pl.concat(blocks), place, unit)


def _first_row(head: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """The index, separator and cells of the first line that is a header or a row of numbers."""
    for index, line in enumerate(head):
        for separator in SEPARATORS:
            cells = split_line(line[:10_000], separator, skipinitialspace=True)
            while cells and not cells[-1].strip():
                cells.pop()
            if _is_header(cells) or _is_data(cells):
                return index, separator, cells
    if not any(map(str.strip, head)):
        raise InputError(f"{path}: the file is empty.")
    raise InputError(f"{path}: no known header and no row of numbers in the first {HEADER_WITHIN} lines. {EXPECTED}")


def _is_header(cells: Sequence[str]) -> bool:
    return sum(plain(cell) in _KNOWN for cell in cells) >= 2


def _is_data(cells: Sequence[str]) -> bool:
    """Lenient, so that a first row with a bad cell is refused and not taken for a title."""
    return len(cells) >= 3 and sum(map(_is_number, cells[:3])) >= 2


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", ""))
    except ValueError:
        return False
    return True


def _layout_from_header(header: Sequence[str], path: Path) -> tuple[Layout, dict[str, int], str | None]:
    """The layout that the header names, the index of each column that it needs, and the unit that x and y name."""
    cells, units = list(map(plain, header)), {}
    for index, match in enumerate(map(_WITH_UNIT.fullmatch, tuple(cells))):
        if match and match[1] not in cells:
            cells[index], units[index] = match[1], match.lastgroup
    found: dict[Layout, dict[str, int]] = {layout: {} for layout in NAMES}
    for layout, roles in NAMES.items():
        for role, names in roles.items():
            if present := [name for name in map(plain, names) if name in cells]:
                found[layout][role] = cells.index(present[0])
    layout = max(found, key=lambda each: sum(role in found[each] for role in REQUIRED))
    for role in REQUIRED:
        if role not in found[layout]:
            wanted = NAMES[layout][role][0]
            raise InputError(f'{path}: no column "{wanted}" among {listed(header)}. Add it, or rename one.')
    for index in found[layout].values():
        if cells.count(cells[index]) > 1:
            raise InputError(f"{path}: column {quoted(header[index])} appears twice. Rename one.")
    unit, other = (units.get(found[layout][axis]) for axis in "xy")
    if unit != other:
        raise InputError(f"{path}: x and y name different units. Give both in one.")
    return layout, found[layout], unit


def _parse_numbers(cells: pl.DataFrame, path: Path, place: Callable[[int], str]) -> pl.DataFrame:
    texts = {role: cells[role].cast(pl.String).fill_null("").str.strip_chars(PADDING) for role in cells.columns[1:]}
    # Coordinates have fractions. If none has a point, their commas are decimal marks and not thousands separators.
    has_point = any(texts[role].str.contains(".", literal=True).any() for role in "xy")
    columns = {"number": cells["number"]}
    for role, text in texts.items():
        if role == "location":
            columns[role] = text.str.to_lowercase().cast(pl.Categorical)
            continue
        whole, digits = role not in ("x", "y"), text
        if text.str.contains(",", literal=True).any():
            if has_point or whole:
                grouped = text.str.contains(r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
                digits = text.str.replace_all(",", "", literal=True).zip_with(grouped, text)
            if not has_point:
                digits = digits.str.replace(",", ".", literal=True)
        values = digits.cast(pl.Float64, strict=False).fill_null(float("nan"))
        if role == "lane":  # a track is of use without it
            columns[role] = values.scatter((values != values.floor().clip(0, MAX_LANE)).arg_true(), float("nan"))
            continue
        limit = 2.0**53 if whole else MAX_COORDINATE
        wrong = values.is_nan() | (values.abs() > limit)
        if (row := first(wrong | (values != values.floor()) if whole else wrong)) is not None:
            wanted = "a whole number" if whole else f"a number within ±{limit:,.0f}"
            fault = f"{role} is {quoted(text[row])}, but must be {wanted}. Correct or remove the row."
            raise InputError(f"{path}, {place(cells['number'][row])}: {fault}")
        columns[role] = values.cast(pl.Int64) if whole else values
    return pl.DataFrame(columns)


SUFFIXES = (".txt", ".csv", ".tsv", *TABLES)
PERIOD_GAP_MILLISECONDS = 10_000
SCENES = {
    "biwi_eth": "eth",
    "biwi_hotel": "hotel",
    "students001": "univ",
    "students003": "univ",
    "crowds_zara01": "zara1",
    "crowds_zara02": "zara2",
}


def read_parts(
    parts: Mapping[str, Sequence[Path]], unit: str | None = None, rate: float | None = None
) -> tuple[Layout, list[Recording]]:
    """The files and folders of each `Recording.part`. `unit` and `rate` hold for files that do not state their own."""
    layouts: dict[Layout, Path] = {}
    recordings: list[Recording] = []
    for part, file in [(part, file) for part, paths in parts.items() for path in paths for file in _files(path)]:
        source = read_rows(file)
        layouts.setdefault(source.layout, file)
        if len(layouts) > 1:
            kinds = " and ".join(f"{each.name} holds {layout.name}" for layout, each in layouts.items())
            raise InputError(f"{file.parent}: {kinds}. Train on one kind at a time.")
        own = clock_rate(source.rows) or rate
        found = list(_vehicles(source, file, own or NGSIM_RATE)) if source.layout.on_road else [_people(source, file)]
        recordings += [
            replace(each, part=part) for each in in_metres(found, source.layout, source.unit or unit, own, file)
        ]
    return next(iter(layouts)), recordings


def _files(path: Path) -> list[Path]:
    with readable(path):
        if not path.is_dir():
            return [path]
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    files = [
        entry
        for entry in entries
        if entry.is_file() and entry.suffix.lower() in SUFFIXES and entry.stem.lower() not in ("readme", "license")
    ]
    if not files:
        raise InputError(f"{path}: no file in it ends in {', '.join(SUFFIXES)}. Name the folder that holds the tracks.")
    if others := [entry.name for entry in entries if entry not in files]:
        log.warning(f"{path}: not reading {listed(others)}.")
    return files


def _people(source: TrackFile, path: Path) -> Recording:
    name, advice = path.stem.lower(), "Keep one, or put each recording in a file of its own."
    return _recording(SCENES.get(name, name), source.rows, source, path, advice)


def _vehicles(source: TrackFile, path: Path, rate: float) -> Iterator[Recording]:
    if "lane" in source.rows.columns and (unknown := source.rows["lane"].is_nan()).any():
        example = source.place(source.rows["number"].filter(unknown)[0])
        log.warning(f"{path}: {unknown.sum():,} row(s) have no lane number, such as {example}. Their lane is unknown.")
    located = "location" in source.rows.columns
    places = source.rows.partition_by("location", as_dict=True) if located else {("",): source.rows}
    advice = "Keep one. If they are from two recordings, Location and an unrounded Global_Time must tell them apart."
    for (location,), rows in sorted(places.items()):
        for period in _periods(rows, rate):
            yield _recording(location or path.stem.lower(), period, source, path, advice)


def _periods(rows: pl.DataFrame, rate: float) -> Iterator[pl.DataFrame]:
    """Vehicle and frame numbers start again in each period. Periods overlap in time, but differ in when frame 0 was."""
    if "time" not in rows.columns:
        yield rows
        return
    origin = rows["time"] - 1000 / rate * rows["frame"]
    origins = origin.unique().sort()
    starts = origins.filter(origins.diff().fill_null(0) > PERIOD_GAP_MILLISECONDS).to_numpy()
    periods = rows.with_columns(period=np.searchsorted(starts, origin.to_numpy(), side="right"))
    yield from (period for _, period in sorted(periods.partition_by("period", as_dict=True).items()))


def _recording(scene: str, rows: pl.DataFrame, source: TrackFile, path: Path, advice: str) -> Recording:
    """In the file's own unit and frames, with each repeated row once. Its step is the most common one."""
    rows = rows.sort("agent", "frame", "number")
    changes = {name: rows[name].diff().fill_null(1) != 0 for name in ("agent", "frame", "x", "y")}
    repeats = ~(changes["agent"] | changes["frame"])
    if (row := first(repeats & (changes["x"] | changes["y"]))) is not None:
        earlier, later = map(source.place, rows["number"][row - 1 : row + 1])
        fault = f"agent {rows['agent'][row]} in frame {rows['frame'][row]} has another position on {earlier}."
        raise InputError(f"{path}, {later}: {fault} {advice}")
    if repeats.any():
        example = source.place(rows["number"].filter(repeats)[0])
        log.warning(f"{path}: {repeats.sum():,} row(s) repeat an earlier one, such as {example}. Each counts once.")
        rows = rows.filter(~repeats)
    agent, frame, points = rows["agent"].to_numpy(), rows["frame"].to_numpy(), rows.select("x", "y", "^lane$")
    gaps, counts = np.unique(np.diff(frame)[np.diff(agent) == 0], return_counts=True)
    return Recording(scene, agent, frame, points.to_numpy(), int(gaps[counts.argmax()]) if len(gaps) else 1)
