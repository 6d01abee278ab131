"""The one schema behind `params.yaml`, `--set` and Python. Nothing here imports torch."""

from sidmill.params.given import Given, ParamsLike, gather
from sidmill.params.reading import overlay, read_file
from sidmill.params.schema import Params, parse

__all__ = ["Given", "Params", "ParamsLike", "gather", "overlay", "parse", "read_file"]
