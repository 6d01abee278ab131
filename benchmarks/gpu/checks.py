"""The checks. `python -m benchmarks.gpu` runs each in an empty folder, as `checks NAME DEVICE small|full`."""

import json
import os
import platform
import signal
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

import sidmill
from benchmarks.catalogs import generate
from benchmarks.gpu.check import Check
from benchmarks.gpu.timing import quantizer
from sidmill.engine.tracker import Tracker
from sidmill.params import overlay, parse

KILLED_AT = 6  # a step
RECIPES = {  # less data, and less work in their tests, than at their defaults
    "body_vae": {"data": {"frames": 60, "vertices": 300}, "model": {"latent": 4, "basis": 16}},
    "dense_descriptors": {
        "data": {"max_side": 64, "crop": 32, "warps": 1},
        "model": {"width": 16},
        "match": {"rotations": 2, "max_zoom": 1, "max_tilt": 1},
    },
    "diffusion_planner": {"data": {"episodes": 8, "validation": 2, "test": 2}, "model": {"width": 8}},
    "trajectory": {"data": {"episodes": 20}},
}


class Witness(Tracker):
    """Keeps each step's loss and the step at which training began. At the step `fatal`, it kills its process."""

    def __init__(self, fatal=None):
        self.fatal, self.losses = fatal, []

    def start(self, run, history):
        self.first_step = max((record.step for record in history), default=0)

    def log(self, record):
        if record.step == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        if "train/loss" in record.metrics:
            self.losses.append(record.metrics["train/loss"])


def catalog(small):
    return np.load(generate("catalog.npy", *((400, 32) if small else (12_000, 128))))


def settings(device, small):
    """Of a fit: the defaults, unless it is small."""
    return {"runtime.device": device} | ({"model.codebook_sizes": [16] * 3, "train.epochs": 10} if small else {})


def plain_release(vectors, small):
    return sidmill.fit(vectors, params=settings("cpu", small), model={"kind": "rqkmeans"})


def machine(check):
    check.figures.update(platform=platform.platform(), python=platform.python_version(), torch=torch.__version__)
    check.figures.update(sidmill=sidmill.__version__, source=sidmill.__path__[0], threads=torch.get_num_threads())
    if check.device == "cuda":
        card = torch.cuda.get_device_properties(0)
        check.figures.update(card=card.name, bytes=card.total_memory, cards=torch.cuda.device_count())
        check.figures.update(cuda=torch.version.cuda, capability=f"{card.major}.{card.minor}")
    check.require("the device computes", torch.ones(4, device=check.device).sum() == 4)


def fit(check):
    vectors = catalog(check.small)
    old, slack = vectors[: len(vectors) * 3 // 4], 4 if check.small else 1
    for kind in ("rqkmeans", "rqvae"):
        made = {on: sidmill.fit(old, params=settings(on, check.small), model={"kind": kind}) for on in check.devices}
        for name, tolerance in {"explained_variance": 0.01, "neighbour_recall": 0.03}.items():
            check.compare(f"{kind}: {name}", {on: each.metrics[name] for on, each in made.items()}, slack * tolerance)
        release = made[check.device]
        check.require(f"{kind}: IDs are unique", len(np.unique(release.ids, axis=0)) == len(old))
        codes = release.tokenizer.to(check.device).encode(vectors)
        check.require(f"{kind}: codes are numpy's", np.array_equal(codes, release.tokenizer.encode(vectors)))
    child = sidmill.fit(vectors, previous=release, params=settings(check.device, check.small))
    check.require("a retrain keeps 95% of the IDs", (child.ids[: len(old)] == release.ids).all(1).mean() >= 0.95)


def witnessed_fit(device, small, work, witness):
    from sidmill.commands.fit import fit_prepared
    from sidmill.stages.prepare import prepare

    often = {"data.path": "catalog.npy", "train.epochs": 10, "train.log_every_steps": 1, "checkpoint.every_steps": 4}
    params = parse(settings(device, small) | often)
    return fit_prepared(params, prepare(params), None, Path(work), [witness])


def resume(check):
    catalog(check.small)
    unbroken = witnessed_fit(check.device, check.small, "unbroken", Witness())
    call = f"witnessed_fit({check.device!r}, {check.small}, 'broken', Witness({KILLED_AT}))"
    victim = subprocess.run([sys.executable, "-c", f"from benchmarks.gpu.checks import *; {call}"])
    check.require("training was killed", victim.returncode == -signal.SIGKILL)
    resumed = witnessed_fit(check.device, check.small, "broken", witness := Witness())
    check.require("it resumed from a checkpoint", 0 < witness.first_step < KILLED_AT)
    check.require("the release has the same bytes", resumed.name == unbroken.name)


def recommender(check):
    """Each user walks from an item to one of its five nearest, and so on."""
    vectors, rng = catalog(check.small)[:2000], np.random.default_rng(0)
    nearest, walks = np.argsort(-vectors @ vectors.T)[:, 1:6], np.empty((150 if check.small else 4000, 8), np.int64)
    walks[:, 0] = rng.integers(len(vectors), size=len(walks))
    for step in range(1, walks.shape[1]):
        walks[:, step] = nearest[walks[:, step - 1], rng.integers(5, size=len(walks))]
    log = pl.DataFrame({"user": np.arange(len(walks)).repeat(walks.shape[1]), "item": walks.ravel()})
    release, params = plain_release(vectors, check.small), {"recommender.epochs": 1 if check.small else 4}
    made = {on: sidmill.Recommender.fit(release, log, params=params | {"runtime.device": on}) for on in check.devices}
    recalls = {on: each.metrics["model"]["recall_10"] for on, each in made.items()}
    check.compare("recall_10", recalls, 0.1 if check.small else 0.03)
    check.require("it has learnt the walks", recalls[check.device] > 0.3)
    made[check.device].save("model")
    answers = [each.recommend(walks[:20].tolist()) for each in (made[check.device], sidmill.Recommender.load("model"))]
    check.require("its saved model answers the same", answers[0] == answers[1])


def mask(check):
    import transformers as hf
    from tokenizers import Tokenizer, models

    from sidmill import lm
    from sidmill.hardware import repeatable

    release, beams = plain_release(catalog(check.small), check.small), 10
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<end>", *"abcdefg"])}, "<end>"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    torch.manual_seed(0)
    shape = {"n_embd": 32, "n_layer": 1, "n_head": 1, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(tokenizer), **shape)).eval()
    lm.add_tokens(release, tokenizer, model.to(check.device))
    prompts = tokenizer(["".join(release.tokens(key)) for key in release.keys[:16]], return_tensors="pt")
    excluded, found = [release.keys[::2]] * 16, {}
    for on in check.devices:
        decoder, inputs = lm.Decoder(release, tokenizer, model.to(on)), prompts.to(on)
        held = decoder.mask(inputs, exclude=excluded)
        search = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": held.max_new_tokens}
        with repeatable(torch.device(on)):
            generated = held.keys(model.generate(**inputs, **search, logits_processor=[held], pad_token_id=0))
            searched = decoder.recommend(inputs["input_ids"].tolist(), beams, excluded)
        found[on] = {"generate": generated, "recommend": searched}
    for way, lists in found[check.device].items():
        check.require(f"{way}: every beam is an allowed item", all(len({*x} - {*excluded[0]}) == beams for x in lists))
        shared = {
            on: [len({*x} & {*y}) for x, y in zip(found[on][way], found["cpu"][way], strict=True)] for on in found
        }
        check.compare(f"{way}: share of the CPU's items", {on: np.mean(shared[on]) / beams for on in shared}, 0.02)


def recipe(name, check):
    """From the same weights, on the same batches. Its test and its samples then run on the device too."""
    from sidmill import recipes
    from sidmill.commands.train import train_recipe

    length = {"steps": 2, "batch_size": 4} if check.small else {"steps": 20}
    params = overlay(RECIPES[name], {"train": {"warmup_steps": 2, "log_every_steps": 1, **length}})
    losses, headlines = {}, {}
    for on in check.devices:
        metrics = train_recipe(name, on, overlay(params, {"runtime.device": on}), trackers=[witness := Witness()])
        losses[on], headlines[on] = np.mean(witness.losses), metrics["headline"]["model"]
    check.compare("mean loss", losses, 0.1 * abs(losses["cpu"]))
    check.figures[metrics["headline"]["metric"]] = headlines
    check.require("its test gives a number", headlines[check.device] is not None)
    answer = recipes.load(check.device)(json.loads(Path(check.device, "samples/input.json").read_text())["inputs"])
    check.require("its saved model predicts", answer and all(np.isfinite(each).all() for each in answer.values()))


CHECKS = {each.__name__: each for each in (machine, fit, resume, recommender, mask)}
CHECKS |= {name: partial(recipe, name) for name in RECIPES}
CHECKS |= {"million": partial(quantizer, 10**6, 384), "ten_million": partial(quantizer, 10**7, 128)}


def main(name, device, size):
    check = Check(device, size == "small")
    try:
        CHECKS[name](check)
    except Exception as error:  # the figures so far still count
        traceback.print_exc()
        check.faults.append(traceback.format_exception_only(error)[0].splitlines()[0])
    Path("found.json").write_text(json.dumps({"faults": check.faults, "figures": check.figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
