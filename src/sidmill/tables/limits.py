"""The largest input that sidmill takes. docs/inputs.md states each of these."""

from sidmill.errors import InputError

MAX_ITEMS = 200_000_000
MAX_INTERACTIONS = 2_000_000_000
MAX_DIMENSIONS = 65_536
MAX_VALUE = 1e15  # in a vector; errors are sums of squares, which must fit in float32
MAX_COLUMNS = 20_000
MAX_KEY_CHARACTERS = 1_024
MAX_CELL_CHARACTERS = 16 * 2**20
MAX_TEXT_BYTES = 8 * 2**30  # a text file or workbook, unpacked: these are read into memory
MAX_EXPANSION = 200  # real tables pack 3 to 30 times, a decompression bomb about 1,000 times
MAX_SHEET_CELLS = 100_000_000  # from A1 to the farthest value: the reader holds the empty cells too
ANY_EXPANSION_BYTES = 64 * 2**20
ANY_PARQUET_EXPANSION_BYTES = 2**30  # Parquet stores a repeated value once, so honest files can pack very well


def check_unpacked(path: object, packed: int, size: int, allowance: int = ANY_EXPANSION_BYTES) -> None:
    if size > max(allowance, MAX_EXPANSION * packed):
        raise InputError(f"{path}: unpacks to over {MAX_EXPANSION} times its size, which is past the limit.")


def check_text_size(path: object, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_TEXT_BYTES / 2**30:g} GiB for text. Save it as Parquet.")


def check_count(source: object, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{source}: {count:,} {what}, but the limit is {limit:,}.")
