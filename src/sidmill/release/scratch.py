"""IDs to measure with, where a release's own were blended with the very rows that are to be predicted.

They leave out a release's queries and related pairs, which have no times and are often counted from those rows.
"""

import numpy as np

from sidmill.catalog.hashes import shuffled, text_hashes
from sidmill.catalog.log import Log
from sidmill.catalog.split import TEST, Split, roles
from sidmill.embed.behaviour import blend
from sidmill.release.content import content_from_ids, stored_content
from sidmill.release.release import Release, prefix_levels
from sidmill.tokenizer.frozen import Tokenizer

SAMPLE = 65_536  # items on which scratch codebooks are fitted
ITERATIONS = 10


def fitted_split(release: Release) -> Split:
    """The split that the IDs were made under, which is the one to test them by."""
    return (release.manifest["behaviour"] or release.manifest["params"]["prepare"])["split"]


def has_seen(release: Release, interactions: Log, held_out: np.ndarray, protocol: str) -> bool:
    """Whether the IDs may have learnt any row of the mask `held_out`, which `protocol` chose."""
    if not (blended := release.manifest["behaviour"]) or not held_out.any():
        return False
    if blended["split"] == protocol == "leave-one-out":
        return False
    if blended["newest"] is None or (times := interactions.time) is None:
        return not blended["split"] == protocol == "time"
    return bool(blended["newest"] >= times[held_out].min())


def scratch_ids(release: Release, training: Log) -> np.ndarray:
    """Unique IDs of the release's shape, by residual k-means on its content and on no behaviour but `training`."""
    import torch

    from sidmill.search.kmeans import kmeans, means
    from sidmill.tokenizer.unique import make_unique

    vectors, order = _blended(release, training), shuffled(release.table("ids")["key"])
    residuals, codebooks = torch.from_numpy(vectors[order[:SAMPLE]]), []
    centre = residuals.mean(0)
    scale = float((residuals - centre).square().mean().sqrt()) or 1.0
    residuals = (residuals - centre) / scale
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for level, size in enumerate(np.minimum(release.tokenizer.in_use, len(residuals)).tolist()):
            codes = kmeans(residuals, size, ITERATIONS, from_points=level == 0)
            codebooks.append(means(residuals, codes, size))
            residuals -= codebooks[-1][codes]
    tokenizer = Tokenizer(centre.numpy(), np.array(scale, np.float32), [each.numpy() for each in codebooks])
    tokenizer = tokenizer.with_sizes(release.tokenizer.sizes)
    ids = _with_prefixes(release, tokenizer.encode(vectors))
    ids[order] = make_unique(tokenizer, vectors, order, ids[order])
    return ids


def codes_before_last_orders(release: Release, interactions: Log) -> np.ndarray:
    """For next-item recall, which compares tokenizers: the codes that the release's own gives without those orders."""
    last = roles(interactions, "leave-one-out") == TEST
    if not has_seen(release, interactions, last, "leave-one-out"):
        return release.ids
    return _with_prefixes(release, release.tokenizer.encode(_blended(release, interactions.filter(~last))))


def _blended(release: Release, training: Log) -> np.ndarray:
    content, params = stored_content(release) or content_from_ids(release), release.manifest["params"]
    hashes = text_hashes(release.table("ids")["key"], params["seed"])
    return blend(content.restored(), hashes, training, params["prepare"]["collaborative_weight"])


def _with_prefixes(release: Release, codes: np.ndarray) -> np.ndarray:
    return np.column_stack([release.ids[:, : prefix_levels(release)], codes])
