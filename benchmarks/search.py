"""Search on Home Depot's titles and real queries: by keywords, by vectors, by both, and by the IDs alone.

An item is relevant if people graded it 2 or more, of 1 to 3. Recall@10 is the share of a query's relevant items that
are in its first ten, and queries with none are left out. NDCG@10 takes the grade less 1 as the gain, and 0 for an item
with no grade. A hash of its text puts each query in the validation or the test half. No release is fitted on either.

Times are for one query at a time, with its embedding, and need an idle machine. The releases are kept in WORK.

SIDMILL_DATA=FOLDER python -m benchmarks.search WORK [--half validation] [--seeds 3]
"""

import argparse
import hashlib
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import tantivy

import sidmill
from benchmarks.catalogs import public
from benchmarks.measuring import heading
from sidmill.catalog.items import Catalog
from sidmill.commands.lookup import Finder
from sidmill.commands.search import Searcher
from sidmill.release.content import content_from_ids
from sidmill.release.encoding import embed_for
from sidmill.search.scan import top

K = 10
RELEVANT = 2
TIMED = 300  # queries, for each seed
FUSED = "fused, as sidmill searches"


def graded_queries(half, keys):
    """For each query, the grade of each row that has one."""
    rows, grades = {key: row for row, key in enumerate(keys)}, defaultdict(dict)
    for query, item, grade in pl.read_csv(public("home_depot/queries.csv.gz")).iter_rows():
        if ("validation", "test")[hashlib.sha256(query.encode()).digest()[0] % 2] == half:
            grades[query][rows[str(item)]] = grade
    return {query: each for query, each in grades.items() if max(each.values()) >= RELEVANT}


def recall_and_ndcg(rows, grades):
    relevant = {row for row, grade in grades.items() if grade >= RELEVANT}
    found, best = [grades.get(row, 1) for row in rows], sorted(grades.values(), reverse=True)[:K]
    dcg, ideal = (sum((grade - 1) / np.log2(n + 2) for n, grade in enumerate(each)) for each in (found, best))
    return len(relevant.intersection(rows)) / len(relevant), dcg / ideal


def by_words(titles, tokenizer):
    """The usual BM25, on whole words."""
    schema = tantivy.SchemaBuilder().add_text_field("title", tokenizer_name=tokenizer)
    index = tantivy.Index(schema.add_unsigned_field("row", fast=True).build())
    with index.writer(num_threads=1) as writer:
        for row, title in enumerate(titles):
            document = tantivy.Document(title=title)
            document.add_unsigned("row", row)
            writer.add_document(document)
    index.reload()
    searcher = index.searcher()

    def search(text):
        words = "".join(each if each.isalnum() else " " for each in text.lower())
        hits = searcher.search(index.parse_query(words), K, count=False).hits
        return searcher.fast_field_values("row", [address for _, address in hits])

    return search


def nearest(content):
    return lambda _, vector: top(content.similarities(vector)[None], K)[1][0]


def by_ids(release, order):
    """Two ways to search by the IDs alone, in which item `n` has the ID of item `order[n]`."""
    levels, ties = release.ids[order].T.copy(), np.random.default_rng(0).random(len(order), np.float32)
    decoded = content_from_ids(release)
    decoded = replace(decoded, vectors=decoded.vectors[order], scales=decoded.scales[order])

    def by_prefix(_, vector):
        shared = np.logical_and.accumulate(levels == release.tokenizer.encode(vector[None]).T).sum(0, np.float32)
        return top((shared + ties)[None], K)[1][0]

    return {"longest shared prefix": by_prefix, "nearest decoded ID": nearest(decoded)}


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def measure(release, half, figures, times):
    searcher, finder, titles = Searcher(release), Finder(release), release.table("items")["title"]
    finder.warm()
    worded = {
        "BM25 on words": by_words(titles, "default"),
        "BM25 on words, with an English stemmer": by_words(titles, "en_stem"),
        "keywords alone": lambda text: searcher.search(text, None, K)[0],
    }
    methods = {name: lambda text, _, search=search: search(text) for name, search in worded.items()}
    methods["vectors alone"] = nearest(searcher.content)
    rows = {key: row for row, key in enumerate(release.keys)}
    methods[FUSED] = lambda text, _: [rows[each["key"]] for each in finder.search(text, K)["matches"]]
    orders = {"real": np.arange(len(release)), "shuffled": np.random.default_rng(0).permutation(len(release))}
    for kind, order in orders.items():
        methods |= {f"{kind} IDs alone, {name}": method for name, method in by_ids(release, order).items()}

    def embedded(texts):
        return embed_for(release, Catalog(pl.Series(texts), pl.Series(texts)), query=True)

    queries = graded_queries(half, release.keys)
    texts = list(queries)
    vectors = embedded(texts)
    for name, method in methods.items():
        lists = (list(method(*query)) for query in zip(texts, vectors, strict=True))
        figures[name].append(np.mean(list(map(recall_and_ndcg, lists, queries.values())), 0))
    for text in np.random.default_rng(0).choice(texts, TIMED, replace=False).tolist():
        (vector,), embedding = timed(embedded, [text])
        for name, method in methods.items():
            times[name].append(timed(method, text, vector)[1] + embedding * (name not in (*worded, FUSED)))
    return len(queries)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--half", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    figures, times = defaultdict(list), defaultdict(list)
    for seed in range(arguments.seeds):
        if not (folder := arguments.work / str(seed)).exists():
            sidmill.fit(public("home_depot/products.csv.gz"), seed=seed).save(folder)
        count = measure(sidmill.load(folder), arguments.half, figures, times)
    heading(f"{count:,} {arguments.half} queries", "Recall@10", "NDCG@10", "p50 ms", "p99 ms")
    for name, runs in figures.items():
        quality = (f"{np.mean(each):.3f} ± {np.std(each):.3f}" for each in np.transpose(runs))
        speed = (f"{each:.1f}" for each in 1000 * np.percentile(times[name], [50, 99]))
        print(f"| {' | '.join([name, *quality, *speed])} |")


if __name__ == "__main__":
    main()
