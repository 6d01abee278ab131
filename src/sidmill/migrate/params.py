"""Params whose keys have moved or gone, or whose default has changed.

`--set` and Python mappings state no format version, so the tables apply to all params, and an old key is never reused.
"""

import io
import json
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

from sidmill.errors import InputError

FORMAT_VERSION = 2

# Each old key, and today's.
MOVED: dict[str, str] = {
    "recommend.keep": "recommender.keep",
    "recommend.seeds": "recommender.audit.seeds",
    "retriever.random_ids": "recommender.audit.random_ids",
    "retriever.epochs": "recommender.audit.epochs",
    "retriever.lr": "recommender.audit.lr",
    "retriever.width": "recommender.audit.width",
    "retriever.layers": "recommender.audit.layers",
    "retriever.beam": "recommender.audit.beam",
    "retriever.filter_seen": "recommender.audit.filter_seen",
}
# Each key that has gone, and why.
DROPPED: dict[str, str] = {
    "encoder.version": "a release keeps its parent's rules of reading and embedding, and a first fit has today's",
    "recommender.new_item_boost": "the recommender learns from the log how many places new items are worth",
}
# Each key whose default has changed: the old one, which a project's file may spell out, and what today's does.
OLD_DEFAULTS: dict[str, tuple[Any, str]] = {
    "prepare.split": ("leave-one-out", "the IDs and the recommender learn each user's two newest orders too"),
    "recommender.filter_seen": (
        True,
        "the recommender offers items again if the log shows that users come back to them",
    ),
    "model.kind": ("rqvae", "a first fit of a large catalog takes the faster rqkmeans. A retrain keeps its parent's"),
    "model.codebook_sizes": (
        [256, 256, 256],
        "a first fit of over a million items gets a fourth level. A retrain keeps its parent's",
    ),
}

Values = MutableMapping[str, Any]


def current(values: Mapping[str, Any], source: str = "params") -> dict[str, Any]:
    """Nested `values` under today's keys."""
    copy = _copied(values)
    _migrate(copy, source)
    return copy


def changes(values: Mapping[str, Any], source: str = "params") -> list[str]:
    """What `current` does to `values`, in words."""
    return _migrate(_copied(values), source)


def old_defaults(values: Mapping[str, Any]) -> list[str]:
    """Advice on each line that gives an old default. Only the user knows whether it was meant, so none is changed."""
    today, advice = current(values), []
    for key, (old, gain) in OLD_DEFAULTS.items():
        if (place := _find(today, key)) and place[0][place[1]] == old:
            advice.append(f"{key}: {json.dumps(old)} is no longer the default. Delete that line, and {gain}.")
    return advice


def check_current(values: Mapping[str, Any], source: str) -> None:
    """Refuse an old key in a project's params file. DVC reads that file itself, and would not notice an edit to it."""
    if found := changes(values, source):
        raise InputError(f"{source}: {found[0]}. Run `sidmill upgrade`, which rewrites the file.")


def rewritten(text: str, source: str) -> tuple[str, list[str]]:
    """A params file in today's format with its comments kept, and each change in words."""
    from ruamel.yaml import YAML

    yaml, written = YAML(), io.StringIO()
    yaml.Representer = type("WithNull", (yaml.Representer,), {})  # a class of its own, as DVC uses ruamel.yaml too
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.representer.add_representer(type(None), lambda to, _: to.represent_scalar("tag:yaml.org,2002:null", "null"))
    values = yaml.load(text) or {}
    if found := _migrate(values, source):
        yaml.dump(values, written)
        # ruamel.yaml hangs blank lines and comments on keys, which may have gone.
        new = re.sub(r"(?m)^( +\S.*\n)(?=\w)", r"\1\n", written.getvalue())
        new = re.sub(r"(?m)^([^#\n'\"]*\S) #", r"\1  #", new)
        text = new + "".join(f"{comment}\n" for comment in re.findall(r"(?<!\S)#.*", text) if comment not in new)
    return re.sub(r"(?m)^format_version: *\d+", f"format_version: {FORMAT_VERSION}", text), found


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _copied(value) if isinstance(value, Mapping) else value for key, value in values.items()}


def _migrate(values: Values, source: str) -> list[str]:
    """Change `values` in place. `sweep` has the same keys, each with a list of values."""
    found = []
    for prefix in ("", "sweep."):
        for old, new in MOVED.items():
            if place := _find(values, prefix + old):
                _move(values, *place, prefix + new, f"{source}, {prefix}{old}")
                found.append(f"{prefix}{old} is now {prefix}{new}")
        for old, reason in DROPPED.items():
            if place := _find(values, prefix + old):
                del place[0][place[1]]
                found.append(f"{prefix}{old} is gone, as {reason}")
        for heading in {old.rpartition(".")[0] for old in MOVED} - {new.partition(".")[0] for new in MOVED.values()}:
            if (place := _find(values, prefix + heading)) and not place[0][place[1]]:
                del place[0][place[1]]
    return found


def _find(section: Values, key: str) -> tuple[Values, str] | None:
    """The section that holds the dotted `key`, and its name there."""
    for name, value in section.items():
        if name == key:
            return section, name
        within = key.startswith(f"{name}.") and isinstance(value, MutableMapping)
        if within and (place := _find(value, key.removeprefix(f"{name}."))):
            return place
    return None


def _move(values: Values, section: Values, name: str, new: str, where: str) -> None:
    value = section.pop(name)
    if place := _find(values, new):
        if place[0][place[1]] not in (value, False, []):  # a new project's file spells these defaults out
            raise InputError(f"{where}: this is now {new}, which is set to another value. Keep only {new}.")
        place[0][place[1]] = value
        return
    *headings, key = new.split(".")
    target = values
    for heading in headings:
        if target.get(heading) is None:
            target[heading] = type(values)()
        if not isinstance(target := target[heading], MutableMapping):
            raise InputError(f"{where}: this is now {new}, but {heading} is not a section. Put its keys under it.")
    if not hasattr(section, "ca"):
        target[key] = value
        return
    target.insert(0, key, value)  # type: ignore[attr-defined]  # first, as the blank line hangs on a section's last key
    if (comment := section.ca.items.pop(name, [None] * 3)[2]) and comment.value.startswith("#"):
        target.yaml_add_eol_comment(comment.value.strip(), key, column=0)  # type: ignore[attr-defined]
