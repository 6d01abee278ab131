"""Whether a prepared catalog may follow the release that `release.previous` names."""

from typing import Any

from sidmill.catalog.sources import weights_of
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.params.data import EncoderParams
from sidmill.release.files import MANIFEST
from sidmill.release.lineage import Lineage, check_retired, check_same_items
from sidmill.release.release import Release, check_dimensions
from sidmill.stages.prepare import Prepared


def inherited_params(parent: Release) -> dict[str, Any]:
    """What `fit --previous` takes from its parent, unless the user says otherwise."""
    stored = parent.manifest["params"]
    data = {name: value for name, value in stored.get("data", {}).items() if name in ("sources", "first_key")}
    values = {"data": data, "model": stored["model"], "prepare": stored.get("prepare", {})}
    return values | ({"encoder": parent.manifest["encoder"]} if parent.manifest["encoder"] else {})


def check_params(params: Params, parent: Release) -> None:
    """The checks that need no data, so that they come before any is embedded."""
    advice = "Set it back, or fit without the previous release, which renames every item."
    columns = [level["column"] for level in parent.manifest.get("prefixes", ())]
    for name, now, before in [
        ("model.codebook_sizes", list(params.model.codebook_sizes), parent.manifest["codebook_sizes"][len(columns) :]),
        ("model.prefix_columns", list(params.model.prefix_columns), columns),
        ("model.kind", params.model.kind, parent.manifest["params"]["model"]["kind"]),
    ]:
        if now != before:
            raise InputError(f"{name} is {now}, but release {parent.name} has {before}. {advice}")


def lineage_of(params: Params, prepared: Prepared, parent: Release) -> Lineage:
    check_params(params, parent)
    source, stored = prepared.source, parent.manifest
    now, before = (
        _described(prepared.encoder, prepared.sources),
        _described(stored["encoder"], stored.get("sources", [])),
    )
    if now[0] != before[0]:
        raise InputError(
            f"{source}: it has {now[1]}, but release {parent.name} has {before[1]}. "
            "Use the same, or fit without the previous release, which renames every item."
        )
    check_dimensions(parent, prepared.vectors.shape[1], source)
    lineage = Lineage.of(parent, prepared.items, prepared.positional)
    check_same_items(lineage, prepared.items, prepared.vectors, prepared.positional, source)
    check_retired(lineage, prepared.items["key"], params.release.max_retired, source)
    return lineage


def _described(encoder: dict[str, Any] | None, sources: list[dict[str, Any]]) -> tuple[list[Any], str]:
    """All that decides what vector an item gets, and the same in words."""
    facts: list[Any] = [weights_of(sources)]
    kinds = {source["kind"] for source in sources} or {"text"}
    words = [f"the source {name} ({kind}, weight {weight:g})" for name, (kind, weight) in facts[0].items()]
    if encoder and "text" in kinds:
        text = EncoderParams.stored(encoder, MANIFEST)
        facts += [text.revision, text.max_tokens, text.prompt, text.version, text.static]
        details = [f"revision {encoder['revision'][:12]}", f"{text.max_tokens} tokens"]
        details += [f"prompt {text.prompt!r}"] * (text.prompt is not None) + ["encoder.version 1"] * (text.version == 1)
        details += ["encoder.static"] * text.static
        words.append(f"the text encoder {text.name} ({', '.join(details)})")
    if encoder and "image" in kinds:
        facts.append(encoder["image_revision"])
        words.append(f"the image encoder {encoder['image_name']} (revision {encoder['image_revision'][:12]})")
    return facts, ", ".join(words) or "ready-made vectors"
