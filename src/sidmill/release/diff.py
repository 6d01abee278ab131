"""What changed between two releases, related or not."""

from typing import Any

import numpy as np

from sidmill.ids import NONE, tokens
from sidmill.release.files import TOKENIZER
from sidmill.release.lineage import retold, rows_in
from sidmill.release.release import Release

EXAMPLES = 5


def diff(old: Release, new: Release) -> dict[str, Any]:
    keys = new.table("ids")["key"]
    rows = rows_in(keys, old.table("ids"))
    common = np.flatnonzero(rows != NONE)
    before, after = old.ids[rows[common]], new.ids[common]
    depth = min(before.shape[1], after.shape[1])
    same = np.logical_and.accumulate(before[:, :depth] == after[:, :depth], 1)
    moved = ~same[:, -1] | (before.shape[1] != after.shape[1])
    return {
        "old": old.name,
        "new": new.name,
        "is_parent": new.manifest["parent"] == old.name,
        "same_tokenizer": old.manifest["files"][TOKENIZER] == new.manifest["files"][TOKENIZER],
        "common": len(common),
        "added": len(new) - len(common),
        "removed": len(old) - len(common),
        "edited": int(retold(old.table("items")[rows[common]], new.table("items")[common]).sum()),
        "moved": int(moved.sum()),
        "unchanged": 1 - float(moved.mean()) if len(common) else None,
        "prefix_unchanged": same.mean(0).tolist() if len(common) else [],
        "examples": [
            {"key": keys[int(common[n])], "old": tokens(before[n]), "new": tokens(after[n])}
            for n in np.flatnonzero(moved)[:EXAMPLES]
        ],
        "metrics": {
            name: {"old": value, "new": new.metrics[name]}
            for name, value in old.metrics.items()
            if isinstance(value, float) and name in new.metrics and name != "unchanged"
        },
    }


def describe(found: dict[str, Any]) -> str:
    relation = "its parent" if found["is_parent"] else "release"
    tokenizer = "the same" if found["same_tokenizer"] else "another"
    lines = [
        f"Release {found['new']} against {relation} {found['old']}, with {tokenizer} tokenizer:",
        f"  {found['added']:,} added, {found['removed']:,} removed, "
        f"{found['common']:,} in both ({found['edited']:,} edited)",
    ]
    if found["common"]:
        lines.append(f"  {found['moved']:,} changed ID, so {found['unchanged']:.2%} are unchanged")
    if found["moved"]:
        lines.append(
            f"  prefixes unchanged, by length: {', '.join(f'{share:.2%}' for share in found['prefix_unchanged'])}"
        )
    lines += [f"    {each['key']!r}: {''.join(each['old'])} → {''.join(each['new'])}" for each in found["examples"]]
    lines += [f"  {name}: {both['old']:.4f} → {both['new']:.4f}" for name, both in found["metrics"].items()]
    return "\n".join(lines)
