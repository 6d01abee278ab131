"""The one way from `params=`, `--params` and `--set` to values."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any, TypeAlias

from sidmill.migrate import params as migrate
from sidmill.params.reading import overlay, read_file, read_setting
from sidmill.params.schema import Params, parse

log = logging.getLogger("sidmill")


@dataclass(frozen=True)
class Given:
    """Params as a user gave them, before they are checked."""

    layers: tuple[Mapping[str, Any], ...]  # each is laid over those before it
    source: str  # what to call them in a message

    @property
    def values(self) -> dict[str, Any]:
        """With the keys as they were given, since a recipe has keys of its own."""
        return reduce(overlay, self.layers, {})

    def over(self, values: Mapping[str, Any]) -> "Given":
        return Given((*self.layers, values), self.source)

    def parse(self, inherited: Mapping[str, Any] | None = None) -> Params:
        """Each layer is migrated alone, so that the later one wins whether it has the old key or the new."""
        layers = [overlay({}, layer) for layer in self.layers]
        for change in (change for layer in layers for change in migrate.changes(layer, self.source)):
            _say_once(f"{self.source}: {change}.")
        layers = [migrate.current(layer, self.source) for layer in layers]
        return parse(reduce(overlay, layers, {}), self.source, inherited)


@cache
def _say_once(note: str) -> None:
    log.warning(note)


ParamsLike: TypeAlias = Mapping[str, Any] | str | Path | Given | None


def gather(params: ParamsLike, settings: Iterable[str] | None = None) -> Given:
    """A params file or a mapping, with each `key=value` of `settings` laid over it."""
    if isinstance(params, Given):
        return params
    first, names = (read_file(Path(params)), [str(params)]) if isinstance(params, str | Path) else (params or {}, [])
    later = [read_setting(setting) for setting in settings or ()]
    return Given((first, *later), " or ".join([*names, "--set"] if later else names) or "params")
