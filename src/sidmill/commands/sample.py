"""`sidmill sample`: an invented shop, small enough to try every command on. docs/getting-started.md uses it."""

import csv
import io
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from sidmill.errors import InputError
from sidmill.storage import atomic, check_folder

# Each department's products are in the order in which its customers tend to buy them.
DEPARTMENTS = {
    "Camping": ("tent", "sleeping bag", "sleeping mat", "camp stove", "lantern"),
    "Coffee": ("espresso machine", "coffee grinder", "milk jug", "espresso cups", "coffee canister"),
    "Cycling": ("road bike", "bike helmet", "bike lock", "bike pump", "saddle bag"),
    "Gardening": ("raised bed", "trowel", "watering can", "pruning shears", "compost bin"),
    "Baking": ("stand mixer", "mixing bowl", "cake tin", "cooling rack", "piping set"),
    "Painting": ("easel", "canvas", "oil paints", "brush set", "palette"),
    "Music": ("guitar", "guitar tuner", "guitar strap", "amplifier", "music stand"),
    "Office": ("desk", "office chair", "desk lamp", "monitor arm", "filing cabinet"),
    "Fishing": ("fishing rod", "fishing reel", "tackle box", "landing net", "waders"),
}
NEW_DEPARTMENT = "Fishing"  # only the later files have it
BRANDS = ("Alderby", "Brindlow", "Corvane", "Dunmarsh")
RANGES = ("Classic", "Compact")
CUSTOMERS, NEW_CUSTOMERS = 300, 50
OPENING = datetime(2024, 1, 1)


@dataclass(frozen=True)
class Product:
    key: str
    department: str
    kind: str
    brand: str
    title: str


def write_sample(folder: Path) -> dict[str, int]:
    """Write a catalog and a log, and both as they are half a year later. Returns each file's number of rows."""
    later = _products()
    first = [product for product in later if product.department != NEW_DEPARTMENT]
    new = [product for product in later if product.department == NEW_DEPARTMENT]
    log = _purchases(first, range(CUSTOMERS), OPENING)
    more = _purchases(new, range(CUSTOMERS, CUSTOMERS + NEW_CUSTOMERS), OPENING + timedelta(days=182))
    catalog_header, log_header = ("sku", "title", "category"), ("user_id", "sku", "timestamp")
    tables: dict[str, list[tuple[str, str, str]]] = {
        "items.csv": [catalog_header, *((each.key, each.title, each.department) for each in first)],
        "log.csv": [log_header, *log],
        "items-later.csv": [catalog_header, *((each.key, each.title, each.department) for each in later)],
        "log-later.csv": [log_header, *log, *more],
    }
    files = {folder / name: _csv(rows) for name, rows in tables.items()}
    check_folder(folder)
    for path, content in files.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise InputError(f"{path} exists, and is not the sample's. Name another folder.")
    for path, content in files.items():
        with atomic(path) as draft:
            draft.write_bytes(content)
    return {name: len(rows) - 1 for name, rows in tables.items()}


def _products() -> list[Product]:
    products: list[Product] = []
    for department, kinds in DEPARTMENTS.items():
        for kind in kinds:
            for brand in BRANDS:
                for name in RANGES:
                    key = f"P{len(products) + 1:03}"
                    products.append(Product(key, department, kind, brand, f"{brand} {name} {kind}"))
    return products


def _purchases(products: Sequence[Product], customers: range, start: datetime) -> list[tuple[str, str, str]]:
    """Each customer goes through one department in order, skips a product now and then, and favours one brand."""
    rng = random.Random(customers.start)
    departments = list(dict.fromkeys(product.department for product in products))
    rows = []
    for customer in customers:
        department, favourite = rng.choice(departments), rng.choice(BRANDS)
        time = start + timedelta(days=rng.randrange(150))
        for kind in DEPARTMENTS[department]:
            time += timedelta(hours=rng.randrange(1, 120))
            if rng.random() < 0.1:
                continue
            brand = favourite if rng.random() < 0.8 else rng.choice(BRANDS)
            bought = rng.choice([each for each in products if (each.kind, each.brand) == (kind, brand)])
            rows.append((f"u{customer + 1}", bought.key, f"{time:%Y-%m-%d %H:%M}"))
    return sorted(rows, key=lambda row: row[2])


def _csv(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
