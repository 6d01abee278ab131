"""Whether a prepared catalog may follow the release that `release.previous` names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sidmill.catalog.log_items import FROM_LOG
from sidmill.catalog.rules import CURRENT, stored_rules
from sidmill.embed.fusion import source_weights
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.params.data import EncoderParams
from sidmill.params.schema import ReleaseParams
from sidmill.release.encoding import check_dimensions, stored_encoder
from sidmill.release.files import MANIFEST
from sidmill.release.keys import check_spelling
from sidmill.release.lineage import Lineage, check_retired, check_same_items
from sidmill.release.release import Release, load
from sidmill.stages.choice import like_parent
from sidmill.stages.prepare import Prepared


def inherited_params(parent: Release) -> dict[str, Any]:
    """What `fit --previous` takes from its parent, unless the user says otherwise."""
    stored = parent.manifest["params"]
    kept = ("sources", "first_key", "image_roots", "filter")
    data = {name: value for name, value in stored["data"].items() if name in kept}
    if FROM_LOG in parent.manifest["columns"]:  # its catalog is read as its log is
        data |= parent.manifest["log"].get("params", {})
    values = {"data": data, "model": stored["model"], "prepare": stored["prepare"]}
    # A budget that was lowered is a promise to the model downstream. One that was raised was for one run.
    values["release"] = {"max_churn": min(stored["release"]["max_churn"], ReleaseParams().max_churn)}
    return values | ({"encoder": stored_encoder(parent.manifest)} if parent.manifest["encoder"] else {})


def log_params(release: Release) -> dict[str, Any]:
    """How a release cuts and splits a log."""
    stored = release.manifest["params"]
    return {"prepare": stored["prepare"], "data": {"as_of": stored["data"].get("as_of")}}


def check_params(params: Params, parent: Release) -> None:
    """The checks that need no data, so that they come before any is embedded."""
    advice = "Set it back, or fit without the previous release, which renames every item."
    columns, model = [level["column"] for level in parent.manifest["prefixes"]], like_parent(params, parent).model
    for name, now, before in [
        ("model.codebook_sizes", list(model.codebook_sizes), parent.manifest["codebook_sizes"][len(columns) :]),
        ("model.prefix_columns", list(model.prefix_columns), columns),
        ("model.kind", model.kind, parent.manifest["params"]["model"]["kind"]),
    ]:
        if now != before:
            raise InputError(f"{name} is {now}, but release {parent.name} has {before}. {advice}")


def checked_lineage(params: Params, prepared: Prepared, parent: Release, home: Path = Path()) -> Lineage:
    """The paths in `release.reserve` start from `home`."""
    check_params(params, parent)
    source, now, before = prepared.source, _described(prepared.origin(params)), _described(parent.manifest)
    if now[0] != before[0]:
        raise InputError(
            f"{source}: it has {now[1]}, but release {parent.name} has {before[1]}. "
            "Use the same, or fit without the previous release, which renames every item."
        )
    check_dimensions(parent, prepared.vectors.shape[1], source)
    if not (prepared.positional or params.data.exact_keys):
        check_spelling(parent, prepared.items["key"], source, cased=FROM_LOG in prepared.columns)
    others = (load(home / path) for path in params.release.reserve or ())
    lineage = Lineage.match(parent, prepared.items, prepared.positional, others)
    check_same_items(lineage, prepared.items, prepared.vectors, prepared.positional, source)
    check_retired(lineage, prepared.items["key"], params.release.max_retired, source)
    return lineage


def _described(origin: Mapping[str, Any]) -> tuple[list[Any], str]:
    """All that decides what vector an item gets, and the same in words."""
    encoder, sources, rules = stored_encoder(origin), origin["sources"], stored_rules(origin)
    facts: list[Any] = [source_weights(sources)]
    kinds = {source["kind"] for source in sources} or {"text"}
    words = [f"the source {name} ({kind}, weight {weight:g})" for name, (kind, weight) in facts[0].items()]
    if encoder and "text" in kinds:
        text = EncoderParams.parse(encoder, MANIFEST)
        facts += [text.revision, text.max_tokens, text.prompt, rules, text.static]
        details = [f"revision {encoder['revision'][:12]}", f"{text.max_tokens} tokens"]
        details += [f"prompt {text.prompt!r}"] * (text.prompt is not None) + ["encoder.static"] * text.static
        details += [f"the rules of input_version {rules.version}"] * (rules != CURRENT)
        words.append(f"the text encoder {text.name} ({', '.join(details)})")
    if encoder and "image" in kinds:
        facts.append(encoder["image_revision"])
        words.append(f"the image encoder {encoder['image_name']} (revision {encoder['image_revision'][:12]})")
    return facts, ", ".join(words) or "ready-made vectors"
