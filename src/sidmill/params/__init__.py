"""The one schema behind `params.yaml`, `--set` and Python. Nothing here imports torch."""

from sidmill.params.reading import gather, overlay, read_file, source_name
from sidmill.params.schema import Params, parse

__all__ = ["Params", "gather", "overlay", "parse", "read_file", "source_name"]
