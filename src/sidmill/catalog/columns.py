"""Which column holds what: the usual names, in order of preference, and the search for them."""

import difflib
from collections.abc import Iterable, Sequence

from sidmill.errors import InputError, listed
from sidmill.tables.matrices import VECTOR
from sidmill.tables.names import find_column, plain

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
USER = (
    *("userid", "user", "uid", "reviewerid", "customerid", "customer", "visitorid", "sessionid", "session"),
    *("username", "customeruserid", "customerno", "customernumber", "customeruniqueid", "householdkey", "membernumber"),
    *("customeremail", "email", "billingemail", "emailbilling"),
)
SESSION = ("userpseudoid", "clientid", "anonymousid", "visitorid", "sessionid", "session", "usersession", "gasessionid")
ORDER = (
    *("ordernumber", "orderid", "orderno", "invoiceno", "invoice", "invoiceid", "invoicenumber", "transactionid"),
    *("ecommercetransactionid", "transactionno", "basketid", "receiptid", "billno"),
)
QUANTITY = ("quantity", "qty", "lineitemquantity", "productqty", "itemquantity", "quantityrefund", "units")
STATUS = ("status", "orderstatus", "financialstatus", "poststatus", "linestatus", "transactiontype")
CANCELLED = ("cancelledat", "canceledat", "cancelled", "canceled", "returned", "isreturn", "isreturned", "iscancelled")
OF_THE_ORDER = ("orderstatus", "financialstatus", "poststatus", "cancelledat", "canceledat")  # and not of one line
STEP = ("timeframe", "timeofday", "step", "eventindex", "eventnumber", "hitnumber", "sequencenumber", "transtime")
LOG_ITEM = (
    *ITEM,
    "aid",
    "stockcode",
    "lineitemsku",
    "productsku",
    "productcode",
    "articleid",
    "variantid",
)  # of logs alone
HISTORY = ("itemidlist", "history", "historyitemid", "historyitemids", "itemhistory", "sequence", "itemseq", "seq")
TARGET = ("target", "targetitem", "targetid", "targetitemid", "nextitem", "label")  # the item that follows a history
TIME = (
    *("timestamp", "unixreviewtime", "eventtime", "datetime", "createdat", "date", "time", "ts", "eventdate"),
    *("ratedat", "orderdate", "purchasedate", "timems", "timestampms", "unixtime", "unixtimestamp", "tdat"),
    *("eventtimestamp", "invoicedate", "transactiondate", "ordertime", "orderpurchasetimestamp", "datecreated"),
)
EVENT = ("eventtype", "event", "eventname", "behaviortype", "behavior", "behaviour", "action", "actiontype", "type")
QUERY = ("query", "querytext", "searchquery", "searchterm", "searchterms", "search", "keyword", "keywords", "question")
GRADE = ("relevance", "relevancescore", "relevant", "grade", "rating", "judgment", "judgement", "escilabel", "label")
COUNT = ("weight", "count", "clicks", "clickcount", "clicked", "purchases", "frequency", "score", "similarity")
USUAL = {*KEY, *TITLE, *DETAILS, *VECTOR, *USER, *HISTORY, *TIME}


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
    return find_column(columns, names, source, f"Choose with {param}.")


def missing(what: str, columns: Sequence[str], param: str, source: object, names_param: str) -> InputError:
    return InputError(
        f"{source}: no {what} column among {listed(columns)}. Name it with {param}. "
        f"If the file has no header, name its columns in order with {names_param}."
    )
