"""What the `ngrams` export is worth to a ranking model, beside hashed item keys (arXiv 2504.02137).

    SIDMILL_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.rankers WORK [--data Beauty] [--seeds 0 1 2]

A tenth of the items are new: the first release and the ranker know nothing of them, and `sidmill add` gives their IDs.
The ranker must put each user's last item above the last items of other users, from the same group of items. So
popularity earns nothing, and a ranker that knows nothing has an AUC of 0.5. It is not trained again after a retrain.
WORK keeps the releases and scores. A seed changes the new items, the IDs and the ranker.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import nn
from torch.nn import functional

import sidmill
from benchmarks.recommender import HIDDEN, files, kept, show
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.split import TEST, TRAIN, VALIDATION, roles
from sidmill.formats.ngrams import DEFAULT_ROWS, prefix_ngrams, splitmix64
from sidmill.params.data import DataParams
from sidmill.recommender.cases import next_orders

HEAD = 0.1  # the most used share of the items. Rare ones are used no more than the median.
HISTORY, WIDTH, RIVALS, BATCH = 10, 32, 8, 1024
RATE, MOST_EPOCHS = 1e-2, 12


class Ranker(nn.Module):
    """An item is the sum of its rows of one table. A small network scores it beside the mean of a history's items."""

    def __init__(self, rows):
        super().__init__()
        self.table = nn.EmbeddingBag(rows, WIDTH, mode="sum")
        nn.init.normal_(self.table.weight, std=0.01)
        self.recency = nn.Parameter(-0.3 * torch.arange(HISTORY, dtype=torch.float32))
        self.mlp = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, features, histories, candidates):
        """`features` are each item's rows. A history is newest first, and then -1."""
        items = self.table(features)
        weights = torch.where(histories >= 0, self.recency, -torch.inf).softmax(1)
        shown = functional.embedding(candidates, items)
        user = (weights[:, None] @ functional.embedding(histories.clamp(min=0), items)).expand_as(shown)
        both = functional.dropout(user * shown, 0.2, self.training)
        return both.sum(2) + self.mlp(torch.cat([user, shown, both], 2))[:, :, 0]


def examples(log, role, wanted):
    """(histories, targets) as tensors."""
    known, ages = role <= wanted, np.arange(HISTORY)
    found = next_orders(log.filter(known), role[known] == wanted, every=True, most=len(log)).histories
    recent = np.where(ages < found.lengths[:, None], found.items[(found.stops[:, None] - 1 - ages).clip(0)], -1)
    return torch.from_numpy(recent), torch.from_numpy(found.targets)


def with_rivals(targets, pool, generator=None):
    """Each target, and then some of `pool`."""
    return torch.cat([targets[:, None], pool[torch.randint(len(pool), (len(targets), RIVALS), generator=generator)]], 1)


@torch.no_grad()
def auc(ranker, features, asked, group):
    histories, targets = (each[torch.from_numpy(group)[asked[1]]] for each in asked)
    scores = ranker.eval()(features, histories, with_rivals(targets, targets, torch.Generator().manual_seed(0)))
    return float((scores[:, :1] - scores[:, 1:]).sign().mean() / 2 + 0.5)


def trained(features, rows, training, validation, known):
    """It stops at the epoch with the best AUC on the validation items."""
    ranker, (histories, targets), best = Ranker(rows), training, (0, None)
    optimizer = torch.optim.AdamW(ranker.parameters(), RATE, weight_decay=0.1, fused=True)
    for _ in range(MOST_EPOCHS):
        for batch in torch.randperm(len(targets)).split(BATCH):
            scores = ranker.train()(features, histories[batch], with_rivals(targets[batch], targets))
            optimizer.zero_grad()
            (-scores.log_softmax(1)[:, 0].mean()).backward()
            optimizer.step()
        if (figure := auc(ranker, features, validation, known)) < best[0]:
            break
        best = figure, {name: each.clone() for name, each in ranker.state_dict().items()}
    ranker.load_state_dict(best[1])
    return ranker


def releases(work, vectors, keys, learnt, new, seed):
    """The first with the new items added, and two with all items and rows: its retrain, and one from scratch."""
    events = learnt.events.select("user", item=keys.gather(learnt.item))

    def fitted(name, chosen, **more):
        if not (work / name).exists():
            log = events.filter(chosen[learnt.item])
            sidmill.fit(vectors[chosen], work / name, keys=keys.filter(chosen), interactions=log, seed=seed, **more)
        return sidmill.load(work / name)

    added, every = sidmill.add(fitted("first", ~new), vectors[new], keys=keys.filter(new)), np.ones(len(keys), bool)
    return added, fitted("retrained", every, previous=added), fitted("scratch", every)


def measure(name, work, seed):
    catalog, path = files(name)
    vectors, rng = np.load(catalog), np.random.default_rng(seed)
    keys = pl.Series(np.arange(len(vectors))).cast(pl.String)
    log, new = read_interactions(DataParams(interactions=str(path)), keys), rng.random(len(keys)) < HIDDEN
    role = roles(log, "leave-one-out")
    counts = np.bincount(log.item[role == TRAIN], minlength=len(keys))
    groups = {"head": ~new & (counts >= np.quantile(counts, 1 - HEAD)), "rare": ~new & (counts <= np.median(counts))}
    groups |= {"new": new, "all": np.ones(len(keys), bool)}
    old = ~new[log.item]
    training, validation = (examples(log.filter(old), role[old], each) for each in (TRAIN, VALIDATION))
    test = examples(log, role, TEST)

    ngrams = np.stack(  # (releases, items, levels)
        [
            prefix_ngrams(release, DEFAULT_ROWS)[0][np.argsort(np.array(release.keys, int))]
            for release in releases(work, vectors, keys, log.filter(role == TRAIN), new, seed)
        ]
    )
    hashed = -1 - (splitmix64(np.arange(len(keys), dtype=np.uint64)) % np.uint64(DEFAULT_ROWS)).astype(np.int64)
    hashed, shuffled = np.tile(hashed[:, None], (len(ngrams), 1, 1)), ngrams[:, rng.permutation(len(keys))]
    kinds = {"hashed keys": [hashed], "n-grams": [ngrams], "both": [hashed, ngrams]}
    kinds |= {"n-grams, IDs shuffled": [shuffled], "both, IDs shuffled": [hashed, shuffled]}
    found = {}
    for kind, parts in kinds.items():
        used, rows = np.unique(features := np.concatenate(parts, 2), return_inverse=True)
        first, retrained, scratch = torch.from_numpy(rows.reshape(features.shape))
        torch.manual_seed(seed)
        ranker = trained(first, len(used), training, validation, ~new)
        found[kind] = {label: auc(ranker, first, test, group) for label, group in groups.items()}
        found[kind]["all, after a retrain"] = auc(ranker, retrained, test, groups["all"])
        found[kind]["all, after a fit from scratch"] = auc(ranker, scratch, test, groups["all"])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", choices=["Beauty", "Scientific"], default="Beauty")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    runs = []
    for seed in arguments.seeds:
        work = arguments.work / arguments.data / str(seed)
        work.mkdir(parents=True, exist_ok=True)
        runs.append(kept(work / "figures.json", partial(measure, arguments.data, work, seed)))
    show(runs)


if __name__ == "__main__":
    main()
