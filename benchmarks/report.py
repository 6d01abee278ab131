"""How long the report of a million items takes to write, to open in Chromium and to search, in CPU seconds.

The titles are Home Depot's, over and over. The IDs are random, and 5% have moved since the parent release.

SIDMILL_DATA=FOLDER python -m benchmarks.report
"""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from playwright.sync_api import sync_playwright

import sidmill
from sidmill.commands.lookup import Finder
from sidmill.evaluate.report import report
from sidmill.release.builder import Assignment, build
from sidmill.release.files import Origin
from sidmill.release.lineage import Lineage

SIZES = (256, 256, 256)
QUERY = "cordless drill"
RUNS = 3


def release_of(count, titles, small):
    """A child release with the tokenizer and params of `small`."""
    rng, moved = np.random.default_rng(0), count // 20
    ids = np.column_stack(np.unravel_index(rng.choice(np.prod(SIZES), count + moved, replace=False), SIZES))
    rows = np.arange(count)
    items = pl.DataFrame({"key": rows.astype(str), "title": titles.gather(rows % len(titles))})
    items = items.with_columns(content=rows.astype(np.uint64), text_hash=rows.astype(np.uint64))
    origin, errors = {name: small.manifest[name] for name in Origin.__annotations__}, rng.random(count, np.float32)
    parent = build(small.tokenizer, Assignment(items, ids[:count], ids[:count], errors, None), origin)
    ids = np.concatenate([ids[count:], ids[moved:count]])
    return build(
        small.tokenizer, Assignment(items, ids, ids, errors, None), origin, Lineage.match(parent, items, False)
    )


def cpu(work):
    start = time.process_time()
    return work(), time.process_time() - start


def browse(browser, path):
    """The CPU seconds of the page's process up to its first frame, and then for a first search."""
    page = browser.new_page()
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")

    def used():
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return next(
            each["value"] for each in session.send("Performance.getMetrics")["metrics"] if each["name"] == "ProcessTime"
        )

    page.goto(path.as_uri())
    opening = used()
    page.fill("#search", QUERY)
    searching = used() - opening
    assert "found" in page.text_content("#found") and page.locator("#results .row").count()
    page.close()
    return opening, searching


def main():
    titles = pl.read_csv(Path(os.environ["SIDMILL_DATA"]) / "home_depot/products.csv.gz")["title"]
    vectors = np.random.default_rng(0).normal(size=(2000, 32))
    small = sidmill.fit(vectors, model={"kind": "rqkmeans", "codebook_sizes": SIZES}, train={"epochs": 1})
    print("| items | MB | write | open | first search in it | `/search`, by keywords |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "report.html")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for count in (10_000, 1_000_000):
            release = release_of(count, titles, small)
            page, writing = cpu(lambda: report(release, release.metrics))  # noqa: B023
            path.write_bytes(page)
            opening, searching = map(statistics.median, zip(*(browse(browser, path) for _ in range(RUNS)), strict=True))
            finder = Finder(release)
            first, later = (cpu(lambda: finder.search(QUERY, 20))[1] for _ in range(2))  # noqa: B023
            figures = f"{len(page) / 1e6:.1f} | {writing:.2f} | {opening:.2f} | {searching:.2f}"
            print(f"| {count:,} | {figures} | {later:.3f}, after {first:.2f} to build its index |", flush=True)


if __name__ == "__main__":
    main()
