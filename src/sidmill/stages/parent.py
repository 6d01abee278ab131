"""Whether a prepared catalog may follow the release that `release.previous` names."""

from typing import Any

from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.release.lineage import Lineage, check_same_items
from sidmill.release.release import Release, check_dimensions
from sidmill.stages.prepare import Prepared


def inherited_params(parent: Release) -> dict[str, Any]:
    """What `fit --previous` takes from its parent, unless the user says otherwise."""
    stored = parent.manifest["params"]
    values = {"model": stored["model"], "prepare": stored.get("prepare", {})}
    return values | ({"encoder": parent.manifest["encoder"]} if parent.manifest["encoder"] else {})


def check_params(params: Params, parent: Release) -> None:
    """The checks that need no data, so that they come before any is embedded."""
    advice = "Set it back, or fit without the previous release, which renames every item."
    for name, now, before in [
        ("model.codebook_sizes", list(params.model.codebook_sizes), parent.manifest["codebook_sizes"]),
        ("model.kind", params.model.kind, parent.manifest["params"]["model"]["kind"]),
    ]:
        if now != before:
            raise InputError(f"{name} is {now}, but release {parent.name} has {before}. {advice}")


def lineage_of(params: Params, prepared: Prepared, parent: Release) -> Lineage:
    check_params(params, parent)
    source, now, before = prepared.source, prepared.encoder, parent.manifest["encoder"]
    if _identity(now) != _identity(before):
        raise InputError(
            f"{source}: it has {_described(now)}, but release {parent.name} has {_described(before)}. "
            "Use the same, or fit without the previous release, which renames every item."
        )
    check_dimensions(parent, prepared.vectors.shape[1], source)
    lineage = Lineage.of(parent, prepared.items, prepared.positional)
    check_same_items(lineage, prepared.items, prepared.vectors, prepared.positional, source)
    return lineage


def _identity(encoder: dict[str, Any] | None) -> tuple[str, int] | None:
    return (encoder["revision"], encoder["max_tokens"]) if encoder else None


def _described(encoder: dict[str, Any] | None) -> str:
    if not encoder:
        return "ready-made vectors"
    return f"the text encoder {encoder['name']} (revision {encoder['revision'][:12]}, {encoder['max_tokens']} tokens)"
