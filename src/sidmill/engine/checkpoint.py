"""Checkpoints on disk: folders of safetensors and JSON, written atomically, checksummed, and free of code."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sidmill.errors import InputError
from sidmill.params.run import InitParams
from sidmill.storage import atomic, check_format, file_hash, fingerprint

if TYPE_CHECKING:
    from torch import Tensor


log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
INDEX = "checkpoint.json"
WEIGHTS = "weights.safetensors"
EMA = "ema.safetensors"
OPTIMIZER = "optimizer.safetensors"
PROGRESS = "progress.json"
HUB = "hf://"


class Damaged(Exception):
    """A checkpoint's files are not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    """A run's whole state after `step` steps, the last of which belongs to epoch `epoch` (from 0)."""

    folder: Path
    step: int
    epoch: int
    metrics: Mapping[str, float]  # the finite results of the evaluation at this step, if there was one
    spare: bool = False  # saved by the clock or on a signal, rather than at a planned step
    final: bool = False
    off_schedule: bool = False  # evaluated only because the run ends here
    hashes: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def weights_path(self) -> Path:
        """The recipe's `state_dict` as it was evaluated (the EMA, if that is on), as a weights-only file."""
        return self.folder / (EMA if EMA in self.hashes else WEIGHTS)

    def weights(self) -> dict[str, "Tensor"]:
        """The content of `weights_path`, on the CPU."""
        return read_tensors(self.weights_path)

    def progress(self) -> dict[str, Any]:
        """The part of the state that is not tensors."""
        return json.loads((self.folder / PROGRESS).read_bytes())

    def verify(self) -> None:
        for name, expected in self.hashes.items():
            if not (self.folder / name).is_file():
                raise Damaged(f"{name} is missing")
            if file_hash(self.folder / name) != expected:
                raise Damaged(f"{name} does not match its checksum")


def encode_tensors(tensors: Mapping[str, "Tensor"]) -> bytes:
    from safetensors.torch import save

    # Copies, because safetensors refuses tied weights. One metadata key, because it writes several in no fixed order.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return save(copies, metadata={"format_version": str(FORMAT_VERSION)})


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    from safetensors.torch import load_file

    return load_file(path)


def write(root: Path, files: Mapping[str, bytes], **fields: Any) -> Checkpoint:
    """Save `files` as a checkpoint under `root`. `fields` are the other fields of `Checkpoint`."""
    fields["hashes"] = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    index = {"format_version": FORMAT_VERSION, "checksum": fingerprint(fields), "checkpoint": fields}
    folder = root / f"step-{fields['step']:09d}"
    with atomic(folder) as draft:
        draft.mkdir()
        for name, content in {**files, INDEX: json.dumps(index, indent=2).encode()}.items():
            (draft / name).write_bytes(content)
    return Checkpoint(folder, **fields)


def read(folder: Path) -> Checkpoint:
    """The checkpoint in `folder`, from its index alone. `verify` checks the other files."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        version = index["format_version"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise Damaged(f"{INDEX} is missing or unreadable") from None
    check_format(version, FORMAT_VERSION, folder / INDEX)
    if index.get("checksum") != fingerprint(index.get("checkpoint")):
        raise Damaged(f"{INDEX} does not match its checksum")
    return Checkpoint(folder, **index["checkpoint"])


def scan(root: Path) -> tuple[list[Checkpoint], dict[Path, Damaged]]:
    """The intact checkpoints under `root`, oldest first, and what is wrong with the others. Changes nothing."""
    intact, damaged = [], {}
    for folder in root.glob("step-*"):
        try:
            checkpoint = read(folder)
            checkpoint.verify()
            intact.append(checkpoint)
        except Damaged as fault:
            damaged[folder] = fault
    return sorted(intact, key=lambda checkpoint: checkpoint.step), damaged


def recover(root: Path) -> list[Checkpoint]:
    """The intact checkpoints under `root`, after clearing what a crash left and setting damaged ones aside."""
    for leftover in root.glob(".*.partial"):
        shutil.rmtree(leftover)
    intact, damaged = scan(root)
    for folder, fault in damaged.items():
        aside = folder.with_name(f"damaged-{folder.name}")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
        log.warning("%s is damaged (%s). Going on without it; it is now %s.", folder, fault, aside.name)
    return intact


def remove(folder: Path) -> None:
    """Delete a folder so that a crash part way leaves nothing that looks like a damaged one."""
    hidden = folder.with_name(f".{folder.name}.removed.partial")
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    shutil.rmtree(hidden)


def initial_weights_path(init: InitParams, param: str = "train.init") -> Path:
    """The weights file that `init` names."""
    if init.path.startswith(HUB):
        return _download(init.path.removeprefix(HUB), param)
    path = Path(init.path)
    if path.is_file():
        return path
    if (path / INDEX).is_file():
        intact = [each for each in scan(path.parent)[0] if each.folder.name == path.name]
    else:
        intact = scan(path / "checkpoints")[0]
    if not intact:
        raise InputError(f"{param}.path: no intact checkpoint in {path}. Name a run folder or a file of weights.")
    chosen = [each for each in intact if init.step in (None, each.step)]
    if not chosen:
        steps = ", ".join(str(each.step) for each in intact)
        raise InputError(f"{param}.step: {path} has no checkpoint at step {init.step}. It has {steps}.")
    return chosen[-1].weights_path


def _download(repository: str, param: str) -> Path:
    """A copy already downloaded wins, so that a push to the hub does not start a new run."""
    from huggingface_hub import hf_hub_download

    for offline in (True, False):
        with suppress(Exception):  # the hub's errors and those of its HTTP client share no other base
            return Path(hf_hub_download(repository, "model.safetensors", local_files_only=offline))
    raise InputError(
        f'{param}.path: model.safetensors could not be fetched from "{repository}" on Hugging Face. '
        "Check the name and the network, or give the path of a copy."
    )
