"""The quantizer's time on a device, beside plain torch k-means and the device's limit for matrix products.

Both start from vectors in a file that the system has cached, and end with every item's nearest codes on the host.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.catalogs import generate
from sidmill.evaluate.quality import explained_variance
from sidmill.hardware import as_tensor
from sidmill.params import parse
from sidmill.stages.prepare import prepare
from sidmill.stages.train import train

LEVELS, SAMPLE_PER_CODE, ITERATIONS, BLOCK = 3, 256, 10, 2**17


def product_rate(device, dtype, side):
    """Operations a second in a product of two large square matrices, at best."""
    matrix, seconds = torch.randn(side, side, device=device, dtype=dtype), []
    for _ in range(6):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # which waits for the device
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def nearest(rows, centres):
    return torch.addmm(-0.5 * centres.square().sum(1), rows, centres.T).argmax(1)


def plain_kmeans(path, size, device):
    """Lloyd's algorithm on a sample, level by level, with the sample and iterations of the CPU's peers."""
    start, vectors = time.perf_counter(), np.load(path, mmap_mode="r")
    rows = np.random.default_rng(0).choice(len(vectors), min(SAMPLE_PER_CODE * size, len(vectors)), replace=False)
    sample, codebooks = as_tensor(vectors[rows], device), []
    for _ in range(LEVELS):
        centres = sample[torch.randperm(len(sample))[:size]]
        for _ in range(ITERATIONS):
            codes = nearest(sample, centres)
            counts = codes.bincount(minlength=size)[:, None]
            sums = torch.zeros_like(centres).index_add_(0, codes, sample)
            centres = torch.where(counts > 0, sums / counts.clamp(min=1), centres)
        sample -= centres[nearest(sample, centres)]
        codebooks.append(centres)
    found = np.empty((len(vectors), LEVELS), np.int64)
    for first in range(0, len(vectors), BLOCK):
        residuals = as_tensor(vectors[first : first + BLOCK], device)
        for level, centres in enumerate(codebooks):
            residuals -= centres[codes := nearest(residuals, centres)]
            found[first : first + BLOCK, level] = codes.cpu().numpy()
    return found, {"seconds": time.perf_counter() - start}


def rqkmeans(path, size, device):
    model = {"kind": "rqkmeans", "codebook_sizes": [size] * LEVELS}
    params = parse({"data.path": path, "model": model, "runtime.device": device})
    prepared = prepare(params)
    with TemporaryDirectory(dir=".") as work:
        start = time.perf_counter()
        tokenizer = train(params, prepared, Path(work)).tokenizers["best-loss"]
        training = time.perf_counter() - start
        codes = tokenizer.to(device).encode(prepared.vectors)
        return codes, {"seconds": time.perf_counter() - start, "seconds of training": training}


def quantizer(items, width, check):
    items, size, side = (2000, 16, 128) if check.small else (items, 256, 4096)
    torch.manual_seed(0)
    # sidmill settles codes in float64, which MPS lacks and most cards do slowly.
    dtypes = [torch.float32] if check.device == "mps" else [torch.float32, torch.float64]
    rates = {str(dtype): product_rate(check.device, dtype, side) for dtype in dtypes}
    limit = 2 * items * width * size * LEVELS / rates[str(torch.float32)]
    check.figures.update({"shape": [items, width], "TFLOP/s": {name: rate / 1e12 for name, rate in rates.items()}})
    check.figures["seconds of the encoding's products, at the float32 limit"] = limit
    path, warm_up = generate("catalog.npy", items, width), generate("warm_up.npy", min(items, 20_000), width)
    found = {}
    for name, method in {"plain torch k-means": plain_kmeans, "sidmill": rqkmeans}.items():
        if not check.small:
            method(warm_up, size, check.device)  # loads the device's kernels
        codes, figures = method(path, size, check.device)
        figures["× the limit"] = figures["seconds"] / limit
        figures["explained variance"] = explained_variance(np.load(path, mmap_mode="r"), codes)
        check.figures[name] = found[name] = figures
    peer, own = found.values()
    own["× plain torch"] = own["seconds"] / peer["seconds"]
    check.require("its codes are as good", own["explained variance"] >= peer["explained variance"] - 0.01)
