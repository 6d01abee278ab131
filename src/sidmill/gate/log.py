"""All the checks of a log against the champion's."""

import polars as pl

from sidmill.catalog.log import Log
from sidmill.catalog.orders import DAY
from sidmill.catalog.split import newest
from sidmill.gate.checks import Check
from sidmill.gate.new_rows import WEEK, check_new_rows
from sidmill.gate.old_rows import MOST_LOST, check_old_rows, check_times
from sidmill.gate.record import Record
from sidmill.params.schema import RetrainParams


def check_log(
    before: Record | None, old_keys: pl.Series, log: Log, keys: pl.Series, limits: RetrainParams
) -> list[Check]:
    """`before` is the record of the champion's log. `old_keys` and `keys` are the champion's items and tonight's.

    With no record, the last week's rows are taken for the new ones.
    """
    if before is None:
        unknown = [Check(name, "not run", "the champion has no record of its log") for name in ("old rows", "new rows")]
        last = newest(log) if log.dated else None
        return unknown if last is None else [unknown[0], *check_new_rows(log, last - WEEK * DAY)]
    times = check_times(before, log)
    if times.verdict == "FAILED":
        return [times]
    # The user's limit on lost rows holds here too if it was raised, or if no dates tell which rows have expired.
    limit = limits.max_lost_interactions
    most_lost = limit if limit > RetrainParams().max_lost_interactions or not before.dated else MOST_LOST
    old = check_old_rows(before, old_keys, log, keys, most_lost)
    if times.verdict == "not run" or before.newest is None:
        return [*old, Check("new rows", "not run", times.finding)]
    return [times, *old, *check_new_rows(log, before.newest)]
