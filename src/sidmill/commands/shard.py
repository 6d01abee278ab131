"""`sidmill embed` and `sidmill encode`: Parquet shards in, a shard out for each, in this process or on Ray Data."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from sidmill.catalog.items import Catalog, read_catalog
from sidmill.embed.texts import embed, encoder_revision
from sidmill.errors import InputError, SidmillError
from sidmill.hardware import choose_device
from sidmill.ids import code_columns
from sidmill.params import Params
from sidmill.params.data import DataParams
from sidmill.progress import progress
from sidmill.release.encoding import codes_for, read_like
from sidmill.release.release import Release, load_tokenizer_only
from sidmill.storage import atomic, check_folder, file_hash, fingerprint
from sidmill.tables.columnar import PARQUET
from sidmill.tables.formats import read_table
from sidmill.tables.table import Layout, readable
from sidmill.tokenizer.frozen import Tokenizer

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
SOURCE = "sidmill_source"  # in a shard's metadata: a hash of everything that its content follows from


def embed_shards(params: Params, source: Path, out: Path) -> int:
    """Write each item's key, title and vector. Returns the number of items."""
    encoder = params.encoder.model_copy(update={"revision": encoder_revision(params.encoder)})
    model = encoder.model_dump(exclude={"query_prompt"}) | {"version": None}  # as the stamps of stored shards have it
    return _run(_Job(params.model_copy(update={"encoder": encoder}), None, model), source, out)


def encode_shards(params: Params, release: Path, source: Path, out: Path) -> int:
    """Write each item's key and nearest codes. Returns the number of items."""
    return _run(_Job(params, release.resolve(), load_tokenizer_only(release).name), source, out)


@dataclass(frozen=True)
class _Job:
    params: Params
    release: Path | None  # None to embed
    model: Any  # what names the encoder or the release

    def __call__(self, shard: Mapping[str, str]) -> dict[str, Any]:
        """Do one shard, unless its output is there already. A fault is returned, as Ray would bury its message."""
        source, target = Path(shard["source"]), Path(shard["target"])
        try:
            data = self.params.data.model_copy(update={"path": str(source), "as_of": None})
            stamp = fingerprint([file_hash(source), data.model_dump(exclude={"image_roots", "path"}), self.model])
            if not target.exists() or pl.read_parquet_metadata(target).get(SOURCE) != stamp:
                table = self._encoded(data) if self.release else self._embedded(read_catalog(data), source)
                with atomic(target) as draft:
                    table.write_parquet(draft, metadata={"format_version": str(FORMAT_VERSION), SOURCE: stamp})
        except SidmillError as error:
            return {"fault": str(error), "status": error.exit_status}
        return {"fault": "", "status": 0}

    def _embedded(self, catalog: Catalog, source: Path) -> pl.DataFrame:
        if catalog.sources:
            raise InputError("data.sources: `sidmill embed` embeds text alone. Leave it out here.")
        if catalog.texts is None:
            raise InputError(f"{source} holds vectors already. To embed its text instead, set data.text_columns.")
        vectors = embed(catalog.texts, self.params.encoder, None, str(choose_device(self.params)))
        return pl.DataFrame({"key": catalog.keys, "title": catalog.titles, "vector": np.asarray(vectors)})

    def _encoded(self, data: DataParams) -> pl.DataFrame:
        release, tokenizer = _opened(self.release, self.model, choose_device(self.params))
        catalog = read_like(release.manifest, data)
        codes = codes_for(tokenizer, release.manifest, catalog, f"release {release.name}")
        return pl.DataFrame([catalog.keys, *code_columns(codes)])


@lru_cache(maxsize=1)
def _opened(path: Path, name: str, device: torch.device) -> tuple[Release, Tokenizer]:
    """`name` keeps a release that took the place of another out of the cache."""
    release = load_tokenizer_only(path)
    return release, release.tokenizer.to(device)


def _run(job: _Job, source: Path, out: Path) -> int:
    if not source.is_dir() and source.suffix.lower() not in PARQUET:
        raise InputError(f"{source}: not a Parquet file, nor a folder of them.")
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out} lies inside {source}, where it would be read as input. Give another --out.")
    with readable(source):
        table = read_table(source, Layout(), PARQUET)
    filled = [file for file, height in table.shards if height]
    targets = {file: out / (file.relative_to(source) if source.is_dir() else file.name) for file in filled}
    _check_out(out, set(targets.values()))
    shards = [{"source": str(file.resolve()), "target": str(target.resolve())} for file, target in targets.items()]
    runtime = job.params.runtime
    if runtime.launcher != "ray" and runtime.workers > 1:
        raise InputError("runtime.workers: one process uses every core here. For more, set runtime.launcher=ray.")
    outcomes = _on_ray(job, shards) if runtime.launcher == "ray" else map(job, shards)
    level = log.level
    try:
        with progress("Shards", len(shards), "shard", runtime.progress) as advance:
            for outcome in outcomes:
                if fault := outcome["fault"]:
                    raise (InputError if outcome["status"] == InputError.exit_status else SidmillError)(fault)
                log.setLevel(level)
                advance(1)
                log.setLevel(max(level, logging.WARNING))  # the first shard has said which columns are read
    finally:
        log.setLevel(level)
    return table.height


def _check_out(out: Path, targets: set[Path]) -> None:
    """Only a shard that this command wrote is ever replaced, and none that it did not ask for may be left beside."""
    check_folder(out)
    for file in (each for each in out.rglob("[!.]*") if each.suffix.lower() in PARQUET and each.is_file()):
        with readable(file):
            if file not in targets or SOURCE not in pl.read_parquet_metadata(file):
                raise InputError(f"{file} is not the output of one of these shards. Remove it, or give another --out.")


def _on_ray(job: _Job, shards: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
    from sidmill.engine.launchers.ray import cluster, uses_gpus

    runtime = job.params.runtime
    with cluster(runtime):
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        # Actors, as Ray would start a process and load the encoder anew for each task that has a GPU.
        pool = ray.data.ActorPoolStrategy(size=min(runtime.workers, len(shards)), max_tasks_in_flight_per_actor=1)
        rows = ray.data.from_items(shards, override_num_blocks=len(shards))
        needs = {"num_cpus": 1, "num_gpus": int(uses_gpus(runtime))}
        yield from rows.map(_Job, fn_constructor_kwargs=vars(job), compute=pool, **needs).iter_rows()
