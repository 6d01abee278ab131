"""The note, `sidmill`, in a language model's config: which release's tokens the model has."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.errors import InputError
from sidmill.ids import token_text
from sidmill.release.ledger import all_given
from sidmill.release.release import Release
from sidmill.storage import check_format, fingerprint

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
SAMPLE = 64  # IDs that the note keeps, each with a hash of its item's key


def write_note(model: Any, release: Release, unused: list[str]) -> None:
    rows = np.unique(np.linspace(0, len(release) - 1, SAMPLE).astype(int))
    model.config.sidmill = {
        "format_version": FORMAT_VERSION,
        "release": release.name,
        "unused": " ".join(unused),
        "sample": {"".join(release.tokens(release.keys[row])): fingerprint(release.keys[row]) for row in rows},
    }


def read_note(model: Any, release: Release) -> dict[str, Any] | None:
    """The model's note, if it has one. A release in which the model's tokens mean other things is refused."""
    if not (note := getattr(model.config, "sidmill", None)):
        return None
    check_format(note["format_version"], FORMAT_VERSION, Path("the model's config.json"))
    name, parent = note["release"], release.manifest["parent"]
    if name in (release.name, parent) or _names_the_same_items(note.get("sample", {}), release):
        return dict(note)
    advice = "Use a release of that lineage, or start again from the base model."
    if "sample" not in note:  # sidmill 0.1.0 kept only the name
        advice = f"Call sidmill.lm.add_tokens with release {name} first, which lets sidmill check its lineage."
        if parent:
            if name not in release.manifest["predecessors"]:
                log.warning(f"The model does not say whether {release.name} descends from its release. {advice}")
            return dict(note)
    raise InputError(
        f"Release {release.name} does not descend from {name}, whose tokens the model has, so they mean other "
        f"things. {advice}"
    )


def _names_the_same_items(sample: dict[str, str], release: Release) -> bool:
    """A lineage never gives an ID to a second item, and keeps on record each one that it gave."""
    given = all_given(release)
    given = given.select("key", id=token_text(release.ids.shape[1])).filter(pl.col("id").is_in(list(sample)))
    return sum(fingerprint(key) == sample[tokens] for key, tokens in given.rows()) > len(given) / 2
