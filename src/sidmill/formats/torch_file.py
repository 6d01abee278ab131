"""The weights in a `torch.save` file, read so that nothing in it can run.

`torch.load(weights_only=True)` cannot read pickle protocol 4, and without that flag torch hands some files to
TorchScript. So the archive is opened here, and each name that its pickle asks for gets an inert stand-in or a refusal.
"""

import io
import math
import pickle
import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sidmill.errors import InputError, quoted
from sidmill.tables import limits
from sidmill.tables.table import readable

MAX_PICKLE_BYTES = 4 * 2**20  # the tensors' values lie outside the pickle
MAX_WEIGHT_BYTES = 4 * 2**30

STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# What trainers save beside the weights. Their values are not needed.
IGNORED = {
    "argparse.Namespace",
    "torch.device",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "_codecs.encode",
}


def read_weights(path: Path) -> dict[str, Tensor]:
    """The file's `state_dict`, or the file itself if it is one, as float32 tensors."""
    with readable(path):
        try:
            with zipfile.ZipFile(path) as archive:
                return _read(archive, path)
        except InputError:
            raise
        except zipfile.BadZipFile:
            raise InputError(
                f"{path}: not a whole archive from torch.save, so it is not loaded. Give a .pth file such as "
                "best_collision_model.pth, saved by torch 1.6 or later."
            ) from None
        except (pickle.UnpicklingError, zlib.error, *_DAMAGE):
            raise InputError(f"{path}: not a checkpoint with a state_dict, or damaged. Copy it again.") from None


_DAMAGE = (ArithmeticError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError, TypeError, ValueError)


def _read(archive: zipfile.ZipFile, path: Path) -> dict[str, Tensor]:
    limits.check_unpacked(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
    (member,) = [each for each in archive.infolist() if each.filename.partition("/")[2] == "data.pkl"]
    limits.check_count(path, member.file_size, MAX_PICKLE_BYTES, "bytes of pickle")
    root, pickled = member.filename.removesuffix("data.pkl"), archive.read(member)
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name.endswith("PUT") and int(argument or 0) > len(pickled):  # pickle would allocate up to it
            raise pickle.UnpicklingError
    content = _Unpickler(pickled, path).load()
    state = dict.get(content, "state_dict", content)
    weights, size = {}, 0
    for name, value in dict.items(state):
        if not (isinstance(name, str) and isinstance(value, tuple) and value[:1] == ("tensor",)):
            continue
        (_, dtype, key, *_), offset, shape, strides = value[1:5]
        stored = archive.getinfo(f"{root}data/{key}")
        limits.check_count(path, size := size + stored.file_size, MAX_WEIGHT_BYTES, "bytes of weights")
        values = torch.frombuffer(bytearray(archive.read(stored)), dtype=dtype)
        if not all(type(length) is int for length in shape) or math.prod(shape) > len(values):
            raise pickle.UnpicklingError
        weights[name] = values.as_strided(shape, strides, offset).float().contiguous()
    return weights


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(pickled))
        self.path = path

    def persistent_load(self, pid: Any) -> Any:
        return pid  # ("storage", dtype, key, device, length)

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so each stand-in is made anew.
        wanted = f"{module}.{name}"
        if module == "torch" and name in STORAGES:
            return STORAGES[name]
        if wanted == "collections.OrderedDict":
            return type("Mapping", (dict,), {})
        if wanted == "torch._utils._rebuild_tensor_v2":
            return lambda *layout: ("tensor", *layout)
        if wanted == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if wanted in IGNORED:
            return type("Ignored", (), dict.fromkeys(["__init__", "__setstate__"], lambda *_: None))
        raise InputError(
            f"{self.path}: it asks for {quoted(wanted)}, which could run code, so it is not loaded. If you trust the "
            'file, save its weights alone, with torch.save(checkpoint["state_dict"], path).'
        )
