"""Recall and NDCG by item, when each case has one right answer."""

import numpy as np

from sidmill.params.retriever import CUTOFFS

NAMES = tuple(f"{metric}_{cutoff}" for metric in ("recall", "ndcg") for cutoff in CUTOFFS)


def gains(ranked: np.ndarray, targets: np.ndarray, sharers: np.ndarray | int = 1) -> dict[str, np.ndarray]:
    """Each metric for each case. `ranked` is (cases, places), best first.

    A hit on an ID that `sharers` items have counts 1 / sharers: the chance that the item shown for it is the right one.
    """
    found = {}
    for cutoff in CUTOFFS:
        hits = ranked[:, :cutoff] == targets[:, None]
        found[f"recall_{cutoff}"] = hits.sum(1) / sharers
        found[f"ndcg_{cutoff}"] = (hits / np.log2(np.arange(hits.shape[1]) + 2)).sum(1) / sharers
    return {name: found[name] for name in NAMES}


def means(by_case: dict[str, np.ndarray], groups: dict[str, np.ndarray]) -> dict[str, float]:
    """The mean of each metric, and as "<group>_<metric>" its mean over each group of cases that is not empty."""
    parts = dict(by_case)
    for group, chosen in groups.items():
        parts |= {f"{group}_{name}": values[chosen] for name, values in by_case.items() if chosen.any()}
    return {name: round(float(values.mean()), 5) for name, values in parts.items()}
