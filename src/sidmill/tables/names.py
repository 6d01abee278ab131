"""Column names, whatever their spelling."""

import re
from collections.abc import Iterable, Sequence

from sidmill.errors import InputError, listed


def plain(name: str) -> str:
    """A name without its case, spacing, punctuation or RecBole type: `Item ID` and `item_id:token` are `itemid`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def find_column(columns: Sequence[str], names: Iterable[str], source: object, advice: str) -> str | None:
    """The column with the first of `names` that is there. `advice` says what to do if two columns have that name."""
    for name in map(plain, names):
        found = [column for column in columns if plain(column) == name]
        if len(found) > 1:
            raise InputError(f"{source}: columns {listed(found)} have the same name. {advice}")
        if found:
            return found[0]
    return None


def like_ids(columns: Sequence[str]) -> list[str]:
    """The columns named like `song_id` or `trackId`."""
    return [column for column in columns if re.search(r"([\W_](?i:id)|[a-z]I[dD])(:token)?$", column)]
