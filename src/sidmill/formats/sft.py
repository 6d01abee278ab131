"""Examples for fine-tuning a language model: a prompt and its completion, with the items that they stand for."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from sidmill.catalog.split import TRAIN
from sidmill.formats.titles import column_as_text
from sidmill.ids import NONE, token_text
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release

DEFAULT_HISTORY = 20
BLOCK = 2**21  # items of histories that are spelt out at a time

# Each item of a history ends in a comma, so an example with its completion is the start of the user's next one.
NEXT_ITEM = "History:{},"
TITLE_TO_ID = "Title: {}\nID:"
ID_TO_TITLE = "ID:{}\nTitle:"
QUERY_TO_ID = "Query: {}\nID:"


def examples(
    release: Release,
    log: pl.DataFrame | None,
    queries: pl.DataFrame | None,
    role: int,
    history: int,
    since: Release | None,
) -> Iterator[pl.DataFrame]:
    """The examples of one part of the split, in blocks. `log` has each row's `role`, and if it `opens` an order.

    With `since`, they are only those that hold an ID or a title which that release did not have for the item.
    """
    items = release.table("ids").select("key", id=token_text(release.ids.shape[1]))
    items = items.with_columns(release.table("items")["title"], moved=True, retitled=False)
    if since:
        items = items.with_columns(_changes(items, since))
    if log is not None:
        yield from _next_items(items, log, role, history)
    rest = {"key": pl.col("key"), "user": pl.lit(None, pl.Int64), "history": pl.lit([], pl.List(pl.String))}
    if queries is not None:
        queries = queries.filter(role=role)
        asked = items[queries["item"]].with_columns(query=column_as_text(queries["query"])).filter("moved")
        yield asked.select(prompt=pl.format(QUERY_TO_ID, "query"), completion="id", task=pl.lit("query_to_id"), **rest)
    if role == TRAIN:
        titled = items.filter(pl.col("title") != "", pl.col("moved") | pl.col("retitled"))
        titled = titled.with_columns(column_as_text(titled["title"]))
        for task, prompt, completion in [
            ("title_to_id", pl.format(TITLE_TO_ID, "title"), pl.col("id")),
            ("id_to_title", pl.format(ID_TO_TITLE, "id"), " " + pl.col("title")),
        ]:
            yield titled.select(prompt=prompt, completion=completion, task=pl.lit(task), **rest)


def _changes(items: pl.DataFrame, since: Release) -> list[pl.Series]:
    """A new item counts as moved."""
    before = since.table("ids").select("key", id=token_text(since.ids.shape[1]))
    rows = rows_in(items["key"], before)
    before = before.with_columns(since.table("items")["title"])[np.maximum(rows, 0)]
    moved = pl.Series(rows == NONE) | (items["id"] != before["id"])
    return [moved.alias("moved"), items["title"].ne_missing(before["title"]).alias("retitled")]


def _next_items(items: pl.DataFrame, log: pl.DataFrame, role: int, history: int) -> Iterator[pl.DataFrame]:
    """An example for each interaction of `role` but a user's first. Its history is what the user did just before.

    A held-out example's history ends before its order, since the order's other lines would give it away.
    """
    users, used = log["user"].to_numpy(), log["item"].to_numpy()
    stops = targets = np.flatnonzero(log["role"].to_numpy() == role)
    if role != TRAIN:
        stops = np.maximum.accumulate(np.arange(len(log)) * log["opens"].to_numpy())[targets]
    starts = np.maximum(np.searchsorted(users, users[stops]), stops - min(history, len(log)))
    moved = items["moved"].to_numpy()[used]
    moved_so_far = np.concatenate([[0], moved.cumsum()])
    wanted = (starts < stops) & (moved[targets] | (moved_so_far[stops] > moved_so_far[starts]))
    targets, stops, lengths = targets[wanted], stops[wanted], (stops - starts)[wanted]
    cuts = np.flatnonzero(np.diff(lengths.cumsum() // BLOCK)) + 1
    for target, stop, length in zip(*(np.split(each, cuts) for each in (targets, stops, lengths)), strict=True):
        example = np.repeat(np.arange(len(stop)), length)
        earlier = items.select("key", "id")[used[np.arange(len(example)) + (stop - length.cumsum())[example]]]
        earlier = earlier.with_columns(example=pl.Series(example).set_sorted())
        yield (
            earlier.group_by("example", maintain_order=True)
            .agg("key", "id")
            .select(
                prompt=pl.format(NEXT_ITEM, pl.col("id").list.join(",")),
                completion=items["id"].gather(used[target]),
                task=pl.lit("next_item"),
                key=items["key"].gather(used[target]),
                user=log["user"].gather(stop).cast(pl.Int64),
                history="key",
            )
        )
