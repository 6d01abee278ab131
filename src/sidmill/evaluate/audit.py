"""The faults that show in an index alone: shared IDs, dead codes and lopsided levels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from sidmill.evaluate.summary import figure_lines, printable
from sidmill.formats.index import Index
from sidmill.ids import NONE, groups, usage

WORST_GROUPS = 5
KEYS_PER_GROUP = 10


def faults(
    index: Index, sizes: Sequence[int] | None, titles: pl.Series | None, spare: Sequence[int] | None = None
) -> dict[str, Any]:
    """With no `sizes`, each codebook is taken to end at the highest code in use. `spare` codes are not dead."""
    figures, numbers = usage(index.codes), index.numbers()
    counter = sizes is None and numbers is not None and _last_level_counts(numbers)
    if sizes is None and numbers is not None:
        start = int(not (numbers[:, : numbers.shape[1] - counter] == 0).any())
        sizes = np.maximum(numbers.max(0) + 1 - start, figures["codes_used"]).tolist()
    sizes = sizes or figures["codes_used"]
    group = groups(index.codes)
    counts = np.bincount(group)
    shared = np.flatnonzero(counts > 1)
    worst = []
    for number in shared[np.argsort(-counts[shared], kind="stable")[:WORST_GROUPS]]:
        rows = np.flatnonzero(group == number)
        rows = rows[index.keys.gather(rows).arg_sort().to_numpy()[:KEYS_PER_GROUP]]
        worst.append(
            {"id": index.spelled(rows[0]), "items": int(counts[number]), "keys": index.keys.gather(rows).to_list()}
            | ({} if titles is None else {"titles": titles.gather(rows).to_list()})
        )
    return figures | {
        "colliding_items": int(counts[shared].sum()),
        "worst_groups": worst,
        "codebook_sizes": list(sizes),
        "dead_codes": (np.subtract(sizes, figures["codes_used"]) - (spare or 0)).clip(0).tolist(),
        "largest_code_share": [float(np.bincount(level).max() / len(level)) for level in index.codes.T],
        "last_level_counts": counter,
    }


def _last_level_counts(numbers: np.ndarray) -> bool:
    """Whether the last token only numbers the items that share all the others, as TIGER's and GRID's does."""
    if numbers.shape[1] < 2:
        return False
    group = groups(numbers[:, :-1] - NONE)
    return bool((numbers[:, -1] <= np.bincount(group)[group]).all())


def describe(found: Mapping[str, Any]) -> str:
    """An audit as text, with the verdict first."""
    judged = found["verdict"]
    lines = [f"{judged['grade'].capitalize()}. {judged['headline']}"]
    lines += [f"  {finding['grade']}: {finding['text']}" for finding in judged["findings"]]
    lines += ["", f"  {'items':<30} {found['items']:,}"]
    lines += figure_lines(found, found["items"])
    lines += ["", "  level    codes     used     dead  perplexity  largest code"]
    columns = (found[name] for name in ("codebook_sizes", "codes_used", "dead_codes", "perplexity"))
    for level, (size, used, dead, even) in enumerate(zip(*columns, strict=True)):
        share = found["largest_code_share"][level]
        lines.append(f"  {level + 1:>5} {size:>8,} {used:>8,} {dead:>8,} {even:>11.1f} {share:>13.1%}")
    if "spare_codes" in found:
        lines.append("  The codes that are neither used nor dead are spare, for the catalog to grow into.")
    if found["last_level_counts"]:
        lines.append("  The last level only numbers the items that share the others, so its use is not judged.")
    if found["worst_groups"]:
        lines += ["", f"  {found['colliding_items']:,} items share an ID. The largest groups:"]
    for group in found["worst_groups"]:
        more = ", …" if group["items"] > len(group["keys"]) else ""
        spelled = ("" if group["id"][0].startswith("<") else " ").join(group["id"])
        lines.append(printable(f"    {spelled}  {group['items']:,} items: {', '.join(group['keys'])[:200]}{more}"))
        lines += [printable(f"      {title}") for title in group.get("titles", [])[:3] if title]
    if "queries" in found:
        lines += ["", *_query_lines(found["queries"])]
    if "neighbour_recall" not in found.get("baselines", {}):
        lines += ["", "Give --embeddings to measure how well the IDs describe their items."]
    return "\n".join(lines)


def _query_lines(figures: Mapping[str, Any]) -> list[str]:
    lines = ["  queries      scored  query recall  same-query recall"]
    for name in ("test", "validation", "train"):
        part = figures[name]
        recalls = (f"{part[each]:.4f}" if each in part else "-" for each in ("query_recall", "same_query_recall"))
        lines.append("  {:<11} {:>7,} {:>13} {:>18}".format(name, part["queries"], *recalls))
    return [
        *lines,
        f"  Chance is {figures['chance']:.4f}. Query recall needs a release that was made from text.",
        "  IDs that were fitted with --queries have learnt the train queries. Another tool's may have learnt them all.",
    ]
