"""Which column holds what: the usual names, in order of preference, and the search for them."""

import difflib
import re
from collections.abc import Iterable, Sequence

from sidmill.errors import InputError

ITEM = ("itemid", "movieid", "productid", "pid", "parentasin", "asin", "sku", "itemkey", "item", "iid")
KEY = ("urlhandle", *ITEM[:-2], "key", "id", "uuid", *ITEM[-2:])
TITLE = (
    *("appname", "title", "movietitle", "producttitle", "itemtitle", "productname", "itemname", "name", "headline"),
    *("prodname", "caption"),
)
DETAILS = (
    *("description", "productdescription", "itemdescription", "desc", "detaildesc", "text", "summary", "overview"),
    *("abstract", "body", "bodyhtml", "content", "features", "brand", "vendor", "author", "authors", "artist"),
    *("categories", "category", "genres", "genre", "class", "type", "tags"),
)
# The first releases did not know these names, and their items would look edited if such columns now joined the text.
LATER = {"urlhandle", "appname", "prodname", "caption", "detaildesc", "bodyhtml", "vendor", "type"}
VECTOR = ("embedding", "embeddings", "vector", "emb", "itememb", "itemembedding")
USER = (
    *("userid", "user", "uid", "reviewerid", "customerid", "customer", "visitorid", "sessionid", "session"),
    "username",
)
HISTORY = ("itemidlist", "history", "historyitemid", "historyitemids", "itemhistory", "sequence", "itemseq", "seq")
TARGET = ("target", "targetitem", "targetid", "targetitemid", "nextitem", "label")  # the item that follows a history
TIME = (
    *("timestamp", "unixreviewtime", "eventtime", "datetime", "createdat", "date", "time", "ts", "eventdate"),
    *("ratedat", "orderdate", "purchasedate", "timems", "timestampms", "unixtime", "unixtimestamp", "tdat"),
)
EVENT = ("eventtype", "event", "eventname", "behaviortype", "behavior", "behaviour", "action", "actiontype", "type")
USUAL = {*KEY, *TITLE, *DETAILS, *VECTOR, *USER, *HISTORY, *TIME}


def plain(name: str) -> str:
    """A name without its case, spacing, punctuation or RecBole type: `Item ID` and `item_id:token` are `itemid`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def named(columns: Sequence[str], name: str, param: str, source: object) -> str:
    """The column that `param` names."""
    if name in columns:
        return name
    if found := usual(columns, [plain(name)], param, source):
        return found
    near = difflib.get_close_matches(name, columns, n=1)
    advice = f'Did you mean "{near[0]}"?' if near else f"The columns are {listed(columns)}."
    raise InputError(f'{source}: {param} is "{name}", but there is no such column. {advice}')


def usual(columns: Sequence[str], names: Iterable[str], param: str, source: object) -> str | None:
    """The column with the first of `names` that is there."""
    for name in names:
        found = [column for column in columns if plain(column) == name]
        if len(found) > 1:
            raise InputError(f"{source}: columns {listed(found)} have the same name. Choose with {param}.")
        if found:
            return found[0]
    return None


def like_ids(columns: Sequence[str]) -> list[str]:
    """The columns named like `song_id` or `trackId`."""
    return [column for column in columns if re.search(r"([\W_](?i:id)|[a-z]I[dD])(:token)?$", column)]


def missing(what: str, columns: Sequence[str], param: str, source: object, names_param: str) -> InputError:
    return InputError(
        f"{source}: no {what} column among {listed(columns)}. Name it with {param}. "
        f"If the file has no header, name its columns in order with {names_param}."
    )


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(map(quoted, names[:12])) + more or "none"


def quoted(value: object) -> str:
    """A value from a file, made fit for a one-line message."""
    text = str(value)
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:60])
    return f'"{shown}{"…" if len(text) > 60 else ""}"'
