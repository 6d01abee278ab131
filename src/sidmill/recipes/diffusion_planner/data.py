"""Reading a log of bidding, in AuctionNet's layout, or a log of auctions, and splitting the data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
import torch

from sidmill.errors import InputError, listed, quoted
from sidmill.recipes.diffusion_planner.baselines import logged
from sidmill.recipes.diffusion_planner.episodes import STATE, Batch, Episodes, conversions_so_far
from sidmill.recipes.diffusion_planner.market import draw_days
from sidmill.recipes.diffusion_planner.params import MAX_EPISODES, STEPS, DataParams
from sidmill.recipes.diffusion_planner.replay import cut_into_days
from sidmill.tables import limits
from sidmill.tables.formats import read_table
from sidmill.tables.names import find_column, plain
from sidmill.tables.table import Layout, Table, first

log = logging.getLogger("sidmill")

KEYS = ("deliveryPeriodIndex", "advertiserNumber")
NEEDED = (*KEYS, "budget", "CPAConstraint", "realAllCost", "realAllConversion", "timeStepIndex", "state", "action")
OPTIONAL = ("reward_continuous", "done")
LARGEST = 1e15  # sums of such numbers still fit in float32

AUCTION = {  # the names that each column may have, in order of preference
    "value": ("pctr", "predicted_ctr", "pvalue", "pcvr", "ctr", "value"),
    "price": ("market_price", "payprice", "winning_price", "leastWinningCost", "price"),
    "click": ("click", "clicked", "clk", "conversion"),
}
MAX_AUCTIONS = 50_000_000


def open_log(path: Path, encoding: str = "utf-8") -> Table:
    names = [plain(name) for name in chain(NEEDED, OPTIONAL, *AUCTION.values())]
    return read_table(path, Layout(names, encoding, usual=names))


def read_auctions(table: Table) -> np.ndarray:
    """(auctions, 3): value, price and click. The clicks are NaN if the log has none."""
    limits.check_count(table.path, table.height, MAX_AUCTIONS, "auctions")
    if table.nameless and len(table.columns) == 3:
        column = dict(zip(("click", "price", "value"), table.columns, strict=True))
    else:
        column = {role: name for role, names in AUCTION.items() if (name := _column(table, *names))}
    if missing := [AUCTION[role][0] for role in ("price", "value") if role not in column]:
        raise InputError(
            f'{table.path}: no column "{missing[0]}" among {listed(table.columns)}. A log of auctions needs '
            "market_price and pctr, or no header and three columns: click, market price, predicted click rate. "
            f"A bidding log needs a header with {', '.join(NEEDED)}."
        )
    click = _flags(table, column["click"]) if "click" in column else np.full(table.height, np.nan)
    price, value = _numbers(table, column["price"]), _numbers(table, column["value"])
    if (row := first(pl.Series(value > 1))) is not None:
        raise table.error(row, f"{column['value']} is {value[row]:g}. It is a predicted rate, so it must be 0 to 1.")
    roles = ", ".join(f"{role} from {quoted(name)}" for role, name in column.items())
    log.info(f"{table.path}: {table.height:,} auctions, taken to be in order of time, with {roles}.")
    return np.stack([value, price, click], 1, dtype=np.float32)


def read_log(table: Table) -> dict[str, np.ndarray]:
    """The fields of `Episodes`. An episode is one advertiser in one period, and its rows may come in any order."""
    limits.check_count(table.path, table.height, MAX_EPISODES * STEPS, "rows")
    column = _columns(table)
    keys = pl.DataFrame({name: table.keys(column[name], name).str.strip_chars() for name in KEYS})
    episode = keys.select(pl.struct(KEYS).rank("dense")).to_series().to_numpy().astype(np.int64) - 1
    limits.check_count(table.path, count := int(episode.max()) + 1, MAX_EPISODES, "episodes")
    step = _steps(table, column["timeStepIndex"], episode, keys)
    length = np.bincount(episode)
    rows = np.zeros((count, STEPS), np.int64)
    rows[episode, step] = np.arange(table.height)
    present = np.arange(STEPS) < length[:, None]
    rows = np.where(present, rows, rows[np.arange(count), length - 1, None])  # after the end, the last row again

    def by_step(name: str) -> np.ndarray:
        return _numbers(table, column[name])[rows] * present

    def by_episode(name: str, positive: bool = False) -> np.ndarray:
        values = _numbers(table, column[name], positive)
        if (row := first(pl.Series(~np.isclose(values, values[rows[episode, 0]], rtol=1e-4, atol=0)))) is not None:
            start = int(rows[episode[row], 0])
            fault = f"{name} is {values[row]:g}, but {values[start]:g} on {table.place(start)}, in the same episode."
            raise table.error(row, f"{fault} Give the whole episode's figure on each of its rows.")
        return values[rows[:, 0]]

    done = _flags(table, column["done"])[rows] if "done" in column else np.zeros_like(present)
    conversions = by_episode("realAllConversion")
    states = _states(table, column["state"])[rows]
    if "reward_continuous" in column:
        expected = (rewards := by_step("reward_continuous")).sum(1)
    else:
        so_far = conversions_so_far(torch.from_numpy(states)).numpy()
        expected, rewards = conversions, np.diff(so_far, append=so_far[:, -1:]).clip(0)
    return {
        "states": states,
        "actions": by_step("action"),
        "rewards": rewards,
        "live": present & (done.cumsum(1) - done == 0),  # rows after the first that is done have no budget to bid with
        "length": length,
        "budget": by_episode("budget", positive=True),
        "target_cpa": by_episode("CPAConstraint", positive=True),
        "cost": by_episode("realAllCost"),
        "conversions": conversions,
        "expected_conversions": expected,
    }


def _column(table: Table, *names: str) -> str | None:
    """The column with the first of `names` that is there."""
    return find_column(table.columns, names, table.path, "Rename or remove one.")


def _columns(table: Table) -> dict[str, str]:
    column = {name: found for name in (*NEEDED, *OPTIONAL) if (found := _column(table, name))}
    if missing := [name for name in NEEDED if name not in column]:
        raise InputError(
            f'{table.path}: no column "{missing[0]}" among {listed(table.columns)}. '
            f"A bidding log needs a header with {', '.join(NEEDED)}."
        )
    return column


def _text(table: Table, name: str) -> pl.Series:
    values = table.column(name)
    if values.dtype.is_nested() or values.dtype == pl.Binary:
        raise InputError(f"{table.path}: column {quoted(name)} holds {values.dtype}. It needs one number in each row.")
    return values.cast(pl.String).fill_null("").str.strip_chars()


def _floats(text: pl.Series) -> np.ndarray:
    """NaN for whatever is not a number within the limit."""
    values = text.cast(pl.Float64, strict=False).to_numpy()
    return np.where(np.abs(values) <= LARGEST, values, np.nan).astype(np.float32)


def _numbers(table: Table, name: str, positive: bool = False) -> np.ndarray:
    text = _text(table, name)
    values = _floats(text)
    if (row := first(pl.Series(~(values > 0 if positive else values >= 0)))) is not None:
        wanted = f"a number {'above' if positive else 'from'} 0, up to {LARGEST:g}"
        raise table.error(row, f"{name} is {quoted(text[row])}. It must be {wanted}, written like 1234.5.")
    return values


def _flags(table: Table, name: str) -> np.ndarray:
    text = _text(table, name)
    values = _floats(text.str.to_lowercase().replace({"true": "1", "false": "0"}))
    if (row := first(pl.Series(~np.isin(values, (0, 1))))) is not None:
        raise table.error(row, f"{name} is {quoted(text[row])}. It must be 0 or 1.")
    return values == 1


def _steps(table: Table, name: str, episode: np.ndarray, keys: pl.DataFrame) -> np.ndarray:
    def whose(row: int) -> str:
        period, advertiser = map(quoted, keys.row(row))
        return f"advertiser {advertiser} in period {period}"

    values = _numbers(table, name)
    if (row := first(pl.Series(~np.isin(values, np.arange(STEPS))))) is not None:
        raise table.error(row, f"{name} is {values[row]:g}. It must be a whole number from 0 to {STEPS - 1}.")
    step = values.astype(np.int64)
    slot = episode * STEPS + step
    if (row := first(~pl.Series(slot).is_first_distinct())) is not None:
        other = table.place(int(np.argmax(slot == slot[row])))
        raise table.error(row, f"step {step[row]} of {whose(row)} is also on {other}. Keep one of them.")
    if (row := first(pl.Series((step > 0) & ~np.isin(slot - 1, slot)))) is not None:
        fault = f"{whose(row)} has step {step[row]}, but no step {step[row] - 1}."
        if (before := first(pl.Series((step == step[row] - 1) & (np.bincount(episode)[episode] == 1)))) is not None:
            fault += f" It may be on {table.place(before)}, the only row of {whose(before)}."
        raise table.error(row, f"{fault} An episode may end early, but must start at 0 and skip no step.")
    return step


def _states(table: Table, name: str) -> np.ndarray:
    """From text such as `(1.0, np.float64(0.5), ...)`, or from a column of lists."""
    cells = table.column(name)
    if isinstance(cells.dtype, pl.List | pl.Array) and cells.dtype.inner.is_numeric():
        cells = cells.cast(pl.List(pl.String))
    else:
        cells = _text(table, name).str.replace_all(r"(np|numpy)\.(float|int)\d+|[()\[\]]", "")
        cells = cells.str.extract_all(r"[^\s,]+")
    sizes = cells.list.len().fill_null(0)
    if (row := first(sizes != len(STATE))) is not None:
        raise table.error(row, f"{name} has {sizes[row]} values. It needs {len(STATE)}, written like (1.0, 0.5, ...).")
    text = cells.explode(empty_as_null=False)
    values = _floats(text)
    if (place := first(pl.Series(np.isnan(values)))) is not None:
        row, index = divmod(place, len(STATE))
        fault = f"value {index + 1} of {name} is {quoted(text[place])}."
        raise table.error(row, f"{fault} It must be a number within ±{LARGEST:g}, written like 1234.5.")
    return values.reshape(-1, len(STATE))


MIN_BIDS = 5


def split(data: DataParams) -> tuple[Episodes, Batch, Batch]:
    """Training episodes, then validation and test: days to play, or other episodes of a bidding log."""
    if not (data.path or data.files):
        validation, test = draw_days(data.validation), draw_days(data.test)
        return logged(draw_days(data.episodes)), validation, test
    path = Path(data.path or "data.files").expanduser()
    parts = data.files.parts().values() if data.files else [[path]]
    tables = [[open_log(file, data.encoding) for file in files] for files in parts]
    priced = _column(tables[0][0], *AUCTION["price"])  # then a "state" is more likely where the user lives
    if not _column(tables[0][0], "realAllCost") and (priced or not _column(tables[0][0], "state")):
        logs = [torch.from_numpy(np.concatenate([read_auctions(table) for table in part])) for part in tables]
        early, *later = cut_into_days(logs, data, path)
        return logged(early), later[0], later[1]
    episodes, *held_out = map(_episodes, tables)
    if held_out:
        return episodes, held_out[0], held_out[1]
    if len(episodes) < 3:
        return _by_time(episodes, path)
    sizes = [min(most, max(1, len(episodes) // 10)) for most in (data.validation, data.test)]
    rows = torch.randperm(len(episodes)).split([len(episodes) - sum(sizes), *sizes])
    return episodes[rows[0]], episodes[rows[1]], episodes[rows[2]]


def _episodes(tables: Sequence[Table]) -> Episodes:
    logs = [read_log(table) for table in tables]
    for table, each in zip(tables, logs, strict=True):
        counts = len(each["length"]), each["length"].sum(), each["live"].sum()
        log.info("{}: {:,} episode(s), {:,} rows, {:,} bids.".format(table.path, *counts))
    return Episodes(**{name: torch.tensor(np.concatenate([each[name] for each in logs])) for name in logs[0]})


def _by_time(episodes: Episodes, path: Path) -> tuple[Episodes, Episodes, Episodes]:
    bids, steps = episodes.live.sum(1), torch.arange(STEPS)
    if bids.max() < MIN_BIDS:
        raise InputError(f"{path}: too little to hold any out. Give 3 episodes, or one of {MIN_BIDS} steps or more.")
    log.warning(
        f"{path}: with under 3 episodes, the last two fifths of each are held out. "
        "That shows that the log loads, but a useful planner needs hundreds of episodes."
    )
    trained = (3 * bids // 5).clamp_min(1)
    validated = (4 * bids // 5).maximum(trained)
    validation = replace(episodes.until(validated), live=(steps >= trained[:, None]) & (steps < validated[:, None]))
    return episodes.until(trained), validation, replace(episodes, live=episodes.live & (steps >= validated[:, None]))
