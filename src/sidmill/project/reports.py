"""A release's metrics and plots, in the forms that DVC and MLflow show."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sidmill.addresses import redacted_values
from sidmill.engine.run import Record
from sidmill.ids import level_columns
from sidmill.release.release import Release
from sidmill.storage import atomic, fingerprint, read_json, write_json
from sidmill.tracking.store import Store

FORMAT_VERSION = 1
RELEASE_TAG = "sidmill.release"
CURVES = ("loss", "reconstruction", "collision_rate")  # DVC ignores rows that do not all have the same fields
MOST_POINTS = 1024  # of one line in DVC's plots


def flat_metrics(release: Release) -> dict[str, float]:
    """The release's metrics as single numbers, with `codes_used_a` and so on for a figure that each level has."""
    flat: dict[str, float] = {}
    for name, value in release.metrics.items():
        if isinstance(value, list):
            flat |= {f"{name}_{level}": each for level, each in zip(level_columns(len(value)), value, strict=True)}
        elif isinstance(value, int | float) and name != "format_version":
            flat[name] = value
    return flat


def log_release(store: Store, run_id: str, release: Release, folder: Path, logged: Container[str] = ()) -> None:
    """Give an MLflow run the release's params, except the sections `logged`, and its hashes, figures and report."""
    manifest, params = release.manifest, redacted_values(release.manifest["params"])
    store.log_params(run_id, {name: section for name, section in params.items() if name not in logged})
    parent = {"sidmill.parent": manifest["parent"]} if manifest["parent"] else {}
    store.set_tags(run_id, {RELEASE_TAG: release.name, "data": manifest["inputs"], **parent})
    log_datasets(store, run_id, release)
    store.log_metrics(run_id, flat_metrics(release))
    for page in folder.glob("*.html"):
        store.log_artifact(run_id, page)


def log_datasets(store: Store, run_id: str, release: Release) -> None:
    """Name its catalog and its log. A model that is registered from the run after this shows them too."""
    data, digest = redacted_values(release.manifest["params"]["data"]), fingerprint(release.manifest["inputs"])
    rows = {data["path"] or "MovieLens demo": len(release)}
    if data["interactions"]:
        rows[data["interactions"]] = release.metrics.get("interactions", 0)
    for source, count in rows.items():
        store.log_dataset(run_id, Path(source).name, source, digest, {"num_rows": count})


def packages_for(release: Release) -> list[str]:
    """What the release's tokenizer needs as a registered model."""
    return ["numpy", "polars", "safetensors", "torch", *["sentence-transformers"] * bool(release.manifest["encoder"])]


def write_reports(folder: Path, release: Release, history: Sequence[Record], best: Mapping[str, Any]) -> None:
    """`best` has the step of each best model. One may win only once annealing has ended and every level is on."""
    curves = [
        {"epoch": record.epoch + 1, "step": record.step, "may_win": int("eval/ranked_loss" in record.metrics)}
        | {name: record.metrics.get(f"eval/{name}") for name in CURVES}
        for record in history
        if "eval/loss" in record.metrics
    ]
    sizes = release.manifest["codebook_sizes"]
    use = [-np.sort(-np.bincount(codes, minlength=max(sizes))) for codes in release.ids.T]
    ranks = range(0, max(sizes), -(-max(sizes) // MOST_POINTS))
    rows = [{"rank": rank + 1, "first_level": int(use[0][rank]), "last_level": int(use[-1][rank])} for rank in ranks]
    with atomic(folder) as draft:
        write_json(draft / "metrics.json", {"format_version": FORMAT_VERSION, **flat_metrics(release)})
        write_json(draft / "curves.json", {"format_version": FORMAT_VERSION, "rows": curves})
        write_json(draft / "code_use.json", {"format_version": FORMAT_VERSION, "rows": rows})
        _draw(draft / "run.png", [counts[:size] for counts, size in zip(use, sizes, strict=True)], curves, best)


def write_retrieval(folder: Path, seed: int, release: Release, result: Mapping[str, Any]) -> None:
    write_json(folder / f"seed-{seed}.json", {"format_version": FORMAT_VERSION, "release": release.name, **result})


def mean_retrieval(folder: Path, seeds: Sequence[int], release: Release) -> dict[str, float]:
    """Figures such as "retriever/recall_10", averaged over those of `seeds` that have been run on this release."""
    found: dict[str, list[float]] = {}
    for path in filter(Path.exists, (folder / f"seed-{seed}.json" for seed in seeds)):
        stored = read_json(path, FORMAT_VERSION)
        if stored.pop("release") == release.name:
            for method in stored.keys() - {"protocol"}:
                for name, value in stored[method].items():
                    found.setdefault(f"{method}/{name}", []).append(value)
    return {name: float(np.mean(values)) for name, values in found.items()}


def _draw(path: Path, use: Sequence[np.ndarray], curves: Sequence[Mapping[str, Any]], best: Mapping[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    loss, collisions, codes = figure.subplots(1, 3)
    epochs, eligible = [row["epoch"] for row in curves], [row["epoch"] for row in curves if row["may_win"]]
    for axes, name, model, title in [
        (loss, "loss", "best-loss", "Held-out loss"),
        (collisions, "collision_rate", "best-collision", "Collisions before assignment"),
    ]:
        axes.plot(epochs, [row[name] for row in curves], marker=".")
        axes.axvspan(eligible[0] - 0.5, eligible[-1] + 0.5, color="0.9", zorder=0, label="a model may win")
        won = [row for row in curves if row["step"] == best[model]["step"]]
        axes.plot([row["epoch"] for row in won], [row[name] for row in won], "*", markersize=14, label=model)
        axes.set(title=title, xlabel="epoch")
        axes.legend()
    for level, counts in zip(level_columns(len(use)), use, strict=True):
        codes.plot(np.arange(1, len(counts) + 1), counts, label=f"level {level}")
    codes.set(title="Items per code", xlabel="codes, busiest first", ylim=(0, None))
    codes.legend()
    figure.savefig(path)
