"""Params as users give them: in a YAML file, by `--set`, or as nested values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sidmill.errors import InputError
from sidmill.migrate.params import FORMAT_VERSION
from sidmill.storage import check_format

MAX_FILE_BYTES = 4 * 2**20


def read_setting(setting: str) -> dict[str, Any]:
    """The `key=value` of one `--set`."""
    key, equals, text = setting.partition("=")
    if not equals:
        raise InputError(f'--set {setting}: give a key and a value, such as "train.epochs=20".')
    return {key.strip(): _yaml(text, f"--set {key}")}


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML params file.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES // 2**20} MiB for a params file.")
    values = _yaml(content, str(path)) or {}
    if not isinstance(values, dict):
        raise InputError(f'{path}: params are lines of "key: value", with a space after the colon.')
    check_format(values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    return overlay({}, values)


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """`top` laid over `base`, section by section. At the top level, "a.b" is short for b inside a."""
    merged = dict(base)
    for key, value in top.items():
        head, *rest = str(key).split(".")
        for name in reversed(rest):
            value = {name: value}
        merged = _merge(merged, {head: value})
    return merged


def _merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both else value
    return merged


def _yaml(text: str | bytes, source: str) -> Any:
    """Read as DVC does, in YAML 1.2, where 1e-3 is a number."""
    from ruamel.yaml import YAML, YAMLError
    from ruamel.yaml.reader import ReaderError

    try:
        return YAML(typ="safe", pure=True).load(text)
    except ReaderError as error:
        raise InputError(f"{source}, byte {error.position}: this is not UTF-8 text. Save it as UTF-8.") from None
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(str(getattr(error, "problem", None) or error).split())[:200]
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        raise InputError(
            f"{source}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}.{hint}"
        ) from None
