"""Keys that a spreadsheet or a person has respelt, which would otherwise become new items beside the old ones.

A key that is stored exactly as given is never in doubt. Of the others, spaces at the ends and the `.0` of a float are
undone. Any other respelling could as well be a new key, or has lost digits, and is refused.
"""

import logging
from collections.abc import Callable

import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables.table import first

log = logging.getLogger("sidmill")

SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"
FLOAT = r"^(-?\d+)[.,]00?$"  # 1.000 may be a thousand
GROUPED = r"^[1-9]\d{0,2}([.,\s']\d{3})+$"
SCIENTIFIC = r"^\d([.,]\d+)?[eE]\+\d{1,3}$|^\d[.,]\d+[eE]\d\d$"
DAY_AND_MONTH = r"^\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)$"  # what becomes of 3-4 or SEPT2
SPREADSHEET_DIGITS = 15  # it writes zeros for the rest
AS_TEXT = "Format the column as text, and export it again from the original."


def restored(
    keys: pl.Series, stored: pl.Series, place: Callable[[int], str], advice: str = "", cased: bool = False
) -> pl.Series:
    """`keys` as a clean file would have them. `stored` are those of a release, retired ones too, or none at all.

    `place` says where a row of `keys` is, and `advice` what to do if a key that is refused is right as it is.
    With `cased`, keys that differ only in letter case are different keys, as they are in a shop's own system.
    """
    rows = (~keys.is_in(stored.implode())).arg_true()
    if rows.is_empty():
        return keys
    given = keys.gather(rows)

    def refuse(doubtful: pl.Series, fault: Callable[[int], str]) -> None:
        if (row := first(doubtful)) is not None:
            more = f" So it is with {doubtful.sum() - 1:,} more." if doubtful.sum() > 1 else ""
            raise InputError(f"{place(rows[row])}: key {quoted(given[row])} {fault(row)}{more} {advice}".rstrip())

    # The stored key that differs only in spaces, or else only in those and a `.0`.
    found = given.clear(len(given))
    for spelling in (trimmed, lambda values: whole(trimmed(values))) if len(stored) else ():
        old, other = matches(spelling(given), spelling(stored), stored)
        if (row := first(found.is_null() & (old != other))) is not None:
            raise InputError(
                f"{place(rows[row])}: key {quoted(given[row])} may stand for {quoted(old[row])} or for "
                f"{quoted(other[row])}. Write it as one of them."
            )
        found = found.fill_null(old)

    new, tidy = found.is_null(), trimmed(given)
    numbered = trimmed(stored).str.contains(r"^-?\d+$").all()
    if numbered and whole(tidy).str.contains(r"^-?\d+$").all():
        tidy = whole(tidy)  # among whole numbers alone, 7.0 is 7
    refuse(new & tidy.str.contains(SCIENTIFIC), lambda _: f"is a number that a spreadsheet has rounded. {AS_TEXT}")
    refuse(new & tidy.str.contains(DAY_AND_MONTH), lambda _: f"was made a date by a spreadsheet. {AS_TEXT}")
    refuse(new & _cut_short(tidy, keys, stored), lambda _: f"has lost its last digits in a spreadsheet. {AS_TEXT}")
    grouped = tidy.str.contains(GROUPED) & (tidy.str.contains("[,\u00a0\u202f]") | (numbered and len(stored) > 0))
    refuse(new & grouped, lambda _: f"is a number with thousands marks. {AS_TEXT}")
    if len(stored) and new.any():
        like = matches(_loose(tidy, cased), _loose(stored, cased), stored)[0]
        refuse(new & like.is_not_null(), lambda row: _respelling(tidy[row], like[row]))
        widths = stored.str.len_bytes()
        if stored.str.contains(r"^\d+$").all() and widths.n_unique() == 1 and stored.str.starts_with("0").any():
            short = new & tidy.str.contains(r"^\d+$") & (tidy.str.len_bytes() < widths[0])
            refuse(
                short, lambda _: f"has lost its leading zeros, as the release's are like {quoted(stored[0])}. {AS_TEXT}"
            )

    clean = found.fill_null(tidy)
    if (row := first(changed := clean != given)) is None:
        return keys
    log.warning(
        f"{place(rows[row])}: read key {quoted(given[row])} as {quoted(clean[row])}. "
        f"In all, {changed.sum():,} key(s) differed only by spaces at the ends or a .0."
    )
    return keys.clone().scatter(rows, clean)


def find_rows(values: pl.Series, keys: pl.Series) -> pl.Series:
    """The row of each value in `keys`, or null. Spaces at either end matter only where they tell two keys apart.

    So does the `.0` of a float.
    """
    rows = _exact_rows(values, keys)
    for spelling in (trimmed, whole):
        if not rows.has_nulls() or (keys := spelling(keys)).is_duplicated().any():
            break
        values = spelling(values)
        rows = rows.fill_null(_exact_rows(values, keys))
    return rows


def _exact_rows(values: pl.Series, keys: pl.Series) -> pl.Series:
    index = keys.to_frame("key").with_row_index("row")
    return values.to_frame("key").join(index, on="key", how="left", maintain_order="left")["row"].cast(pl.UInt32)


def trimmed(keys: pl.Series) -> pl.Series:
    return keys.str.strip_chars(SPACES)


def whole(keys: pl.Series) -> pl.Series:
    return keys.str.replace(FLOAT, "${1}")


def _loose(keys: pl.Series, cased: bool) -> pl.Series:
    """Without what a spreadsheet or a keyboard changes. Punctuation stays, so A-1 is not A1."""
    keys = trimmed(keys).str.normalize("NFKC")
    keys = (keys if cased else keys.str.to_lowercase()).str.replace(r"""^'|^="(.*)"$""", "${1}")
    keys = whole(keys.str.replace_all(r"\D", "").zip_with(keys.str.contains(GROUPED), keys))
    return keys.str.replace(r"^\+?0*(\d+(\.\d+)?)$", "${1}").str.replace(r"^(\d+\.\d+?)0+$", "${1}")


def matches(spelt: pl.Series, stored_spelt: pl.Series, stored: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The first and the last of the `stored` keys that are spelt as each of `spelt`, or nulls."""
    index = pl.DataFrame({"spelt": stored_spelt, "key": stored}).filter(stored_spelt.is_in(spelt.implode()))
    index = index.group_by("spelt").agg(first=pl.first("key"), last=pl.last("key"))
    found = spelt.to_frame("spelt").join(index, "spelt", how="left", maintain_order="left")
    return found["first"], found["last"]


def _cut_short(unknown: pl.Series, keys: pl.Series, stored: pl.Series) -> pl.Series:
    """Which of `unknown` are long numbers whose last digits became zeros, as those of all such `keys` then did."""
    long = rf"^\d{{{SPREADSHEET_DIGITS + 1},}}$"
    tails, cut = keys.filter(keys.str.contains(long)).str.slice(SPREADSHEET_DIGITS), unknown.str.contains(long)
    if tails.is_empty() or tails.str.contains("[1-9]").any():
        return cut & False
    if tails.str.len_bytes().sum() >= 6:  # too many for chance
        return cut
    heads = stored.filter(stored.str.contains(long)).str.head(SPREADSHEET_DIGITS)
    return cut & unknown.str.head(SPREADSHEET_DIGITS).is_in(heads.implode())


def _respelling(key: str, old: str) -> str:
    if key.lower() == old.strip().lower():
        return f"is the release's {quoted(old)} in another letter case. Write it as the release does."
    how = "but for leading zeros" if key.lstrip("0") == old.lstrip("0") else "respelt"
    return f"is the release's {quoted(old)} {how}. Write it as the release does: in a spreadsheet, as text."
