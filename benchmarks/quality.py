"""The quality of sidmill's IDs beside faiss's and vector-quantize-pytorch's, on the public catalogs.

SIDMILL_DATA=FOLDER python -m benchmarks.quality

Every method gets the same vectors and three codebooks of 256, and is judged from its codes alone.
"""

import time

import faiss
import numpy as np
import torch
from torch import nn
from vector_quantize_pytorch import ResidualVQ

import sidmill
from benchmarks.catalogs import public_vectors
from sidmill.evaluate.quality import neighbour_recalls, score

QUIET = {"runtime.progress": False}


def faiss_kmeans(vectors):
    residuals, codes = vectors.copy(), []
    for level in range(3):
        kmeans = faiss.Kmeans(vectors.shape[1], 256, seed=level, min_points_per_centroid=1)
        kmeans.train(residuals)
        codes.append(kmeans.assign(residuals)[1])
        residuals -= kmeans.centroids[codes[-1]]
    return np.stack(codes, 1)


def faiss_residual(vectors):
    quantizer = faiss.ResidualQuantizer(vectors.shape[1], 3, 8)
    quantizer.max_beam_size = 1
    quantizer.cp.min_points_per_centroid = 1
    quantizer.train(vectors)
    return quantizer.compute_codes(vectors).astype(np.int64)


def vector_quantize_pytorch(vectors, epochs=60, latent=128):
    torch.manual_seed(0)
    items = torch.from_numpy((vectors - vectors.mean(0)) / (vectors - vectors.mean(0)).std())
    encoder = nn.Sequential(nn.Linear(items.shape[1], 512), nn.ReLU(), nn.Linear(512, latent))
    decoder = nn.Sequential(nn.Linear(latent, 512), nn.ReLU(), nn.Linear(512, items.shape[1]))
    quantizer = ResidualVQ(
        dim=latent,
        num_quantizers=3,
        codebook_size=256,
        kmeans_init=True,
        dead_code_threshold_ratio=1 / 256,  # 0.25 scores worse on Beauty
        commitment_weight=0.25,
    )
    optimizer = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()], 1e-3)
    for _ in range(epochs):
        for batch in items[torch.randperm(len(items))].tensor_split(len(items) // 1024):
            quantized, _, commitment = quantizer(encoder(batch))
            optimizer.zero_grad()
            (nn.functional.mse_loss(decoder(quantized), batch) + commitment.mean()).backward()
            optimizer.step()
    with torch.no_grad():
        return quantizer.eval()(encoder(items))[1].numpy()


METHODS = {
    "faiss k-means, level by level": faiss_kmeans,
    "faiss residual quantizer, greedy": faiss_residual,
    "RQ-VAE on vector-quantize-pytorch": vector_quantize_pytorch,
    "sidmill `rqkmeans`": lambda vectors: sidmill.fit(vectors, params=QUIET, model={"kind": "rqkmeans"}).ids,
    "sidmill `rqvae`, the default": lambda vectors: sidmill.fit(vectors, params=QUIET).ids,
}
FOUR_LEVELS = {
    "the default, with four levels": lambda vectors: (
        sidmill.fit(vectors, params=QUIET, model={"codebook_sizes": [256] * 4}).ids
    ),
    "`preset: staged`": lambda vectors: sidmill.fit(vectors, params=QUIET, preset="staged").ids,
}


def left_out(vectors, whole):
    """Neighbour recall when a tenth of the items are encoded after training, beside that of the codes `whole`."""
    later = np.random.default_rng(0).permutation(len(vectors))[: len(vectors) // 10]
    known = np.setdiff1d(np.arange(len(vectors)), later)
    release = sidmill.fit(vectors[known], params=QUIET)
    codes = np.empty_like(whole)
    codes[known], codes[later] = release.ids, release.encode(vectors[later])
    for name, queries in {"all items": None, "that tenth alone": later}.items():
        before, after = (neighbour_recalls(vectors, each, queries).mean() for each in (whole, codes))
        print(f"With a tenth left out and encoded afterwards, neighbour recall of {name}: {before:.3f} → {after:.3f}")


def small_catalogs():
    """Neighbour recall on random parts of Scientific, with spare codes and with every code in use."""
    vectors = np.random.default_rng(0).permutation(public_vectors("Scientific"))
    print("\n| items | chance | `rqvae` | with every code | `rqkmeans` | with every code |\n|---|---|---|---|---|---|")
    for items in (400, 1000):
        models = [{"kind": kind, "items_per_code": count} for kind in ("rqvae", "rqkmeans") for count in (16, None)]
        found = [
            sidmill.fit(vectors[:items], params=QUIET, model=model).metrics["neighbour_recall"] for model in models
        ]
        print(f"| {items:,} | {' | '.join(f'{each:.3f}' for each in (100 / (items - 1), *found))} |", flush=True)


def compare(name, methods):
    """Print each method's scores and time on the public set `name`. Returns its vectors and the last codes."""
    vectors, times = public_vectors(name), []
    sidmill.fit(np.eye(4), params=QUIET, train={"epochs": 1})  # so that no time includes an import
    print(f"\n| {name} | collisions | explained variance | neighbour recall | seconds | × the first |")
    print("|---|---|---|---|---|---|")
    for label, method in methods.items():
        start = time.perf_counter()
        codes = method(vectors)
        times.append(time.perf_counter() - start)
        found = score(vectors, codes)
        print(
            f"| {label} | {found['collision_rate']:.1%} | {found['explained_variance']:.3f} "
            f"| {found['neighbour_recall']:.3f} | {times[-1]:.1f} | {times[-1] / times[0]:.2f} |",
            flush=True,
        )
    print()
    return vectors, codes


def main():
    for name in ("Beauty", "Scientific"):
        left_out(*compare(name, METHODS))
    compare("Beauty", FOUR_LEVELS)
    small_catalogs()


if __name__ == "__main__":
    main()
