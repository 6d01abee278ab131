"""A model's folder: a manifest, the items, its figures and report, and the arrays of each source and the ranker."""

import json
from pathlib import Path

import polars as pl
import safetensors.numpy

from sidmill.errors import InputError
from sidmill.ids import code_columns
from sidmill.migrate.recommender import FORMAT_VERSION, Stored, current
from sidmill.params.recommender import ModelParams
from sidmill.recommender.items import Items
from sidmill.recommender.model import Model, Provenance
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.sources import SOURCES
from sidmill.release.files import file_hashes, parquet_bytes
from sidmill.release.release import code_matrix
from sidmill.storage import atomic, check_folder, fingerprint, json_bytes, read_json

MANIFEST, ITEMS, METRICS, ARRAYS = "recommender.json", "items.parquet", "metrics.json", ".safetensors"
REPORT = "report.html"


def save_model(model: Model, path: Path, report: bytes | None = None) -> None:
    """Write the model as a new folder, with the page `report`, whole or not at all."""
    if (path / MANIFEST).is_file() and load_model(path).name == model.name:
        return
    check_vacant(path)
    items, note = model.items, {"format_version": str(FORMAT_VERSION)}
    files = {ITEMS: parquet_bytes(items.table.with_columns(new=items.new).with_columns(code_columns(items.ids)))}
    for name, arrays in {"vectors": {"vectors": items.content}, **model.arrays()}.items():
        if arrays:
            files[name + ARRAYS] = safetensors.numpy.save(dict(arrays), note)
    if model.metrics:
        files[METRICS] = json_bytes(model.metrics)
    if report:
        files[REPORT] = report
    manifest = {"name": model.name, **model.description(), "files": file_hashes(files)}
    files[MANIFEST] = json_bytes({"format_version": FORMAT_VERSION, **manifest, "checksum": fingerprint(manifest)})
    with atomic(path.resolve()) as draft:
        draft.mkdir()
        for name, content in files.items():
            (draft / name).write_bytes(content)


def load_model(path: Path) -> Model:
    manifest, table, arrays = _read(path)
    kinds, source = {kind.name: kind for kind in SOURCES}, str(path / MANIFEST)
    if unknown := [name for name in manifest["sources"] if name not in kinds]:
        raise InputError(f'{path} has the source "{unknown[0]}", which this sidmill lacks. Upgrade sidmill.')
    params, sizes = ModelParams.parse(manifest["params"], source), tuple(manifest["codebook_sizes"])
    ids, content = code_matrix(table, len(sizes)), arrays["vectors"]["vectors"]
    items = Items(manifest["release"], table.select("key", "title"), ids, sizes, content, table["new"].to_numpy())
    sources = [kinds[name](items, arrays.get(name, {}), params) for name in manifest["sources"]]
    ranker = Ranker(arrays["ranker"]) if "ranker" in arrays else None
    provenance = Provenance.parse({name: manifest[name] for name in Provenance.model_fields}, source)
    return Model(items, sources, ranker, params, provenance, manifest["name"], manifest["metrics"])


def _read(path: Path) -> Stored:
    """The folder's contents, checked, in today's format."""
    folder = path.resolve()  # once, so that a link swapped meanwhile cannot mix two models
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{path}: not a recommender, as it has no {MANIFEST}. Give a folder that `sidmill recommender fit` wrote."
        )
    damaged = InputError(f"{path}: a file is missing, edited or damaged. Restore the whole recommender.")
    manifest = read_json(folder / MANIFEST, FORMAT_VERSION)
    if not isinstance(hashes := manifest.get("files"), dict):
        raise damaged
    files = {each.name: each.read_bytes() for each in folder.iterdir() if each.name in hashes and each.is_file()}
    if ITEMS not in files or file_hashes(files) != hashes:
        raise damaged
    files.pop(REPORT, None)
    table, metrics = pl.read_parquet(files.pop(ITEMS)), json.loads(files.pop(METRICS, b"null"))
    arrays = {name.removesuffix(ARRAYS): safetensors.numpy.load(files.pop(name)) for name in list(files)}
    stored = current(Stored(manifest, table, arrays), json.loads((folder / MANIFEST).read_bytes())["format_version"])
    if stored.manifest.pop("checksum", None) != fingerprint(stored.manifest):
        raise damaged
    return stored._replace(manifest=stored.manifest | {"metrics": metrics})


def check_vacant(path: Path) -> None:
    """Refuse a place at which a model cannot be written."""
    check_folder(path)
    if path.exists() and any(path.iterdir()):
        held = "another recommender, which is never changed" if (path / MANIFEST).exists() else "other files"
        raise InputError(f"{path} holds {held}. Choose a new or empty folder.")
