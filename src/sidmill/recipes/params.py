"""The params that the built-in recipes share. Importing them does not import torch."""

from typing import Self

from pydantic import model_validator

from sidmill.engine.files import FileLists
from sidmill.params.section import Section


class DataFiles(Section):
    """Where a recipe's data are. With neither key, it generates some."""

    path: str | None = None  # a file or a folder, which the recipe splits
    files: FileLists | None = None  # the user's own split

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path and self.files:
            raise ValueError("path and files both name the data. Keep one.")
        return self
