"""The public surface of the sidmill, as a set of lines. A release may add lines, and never drop one."""

import inspect
import re

import typer.main

import sidmill
from sidmill import engine, recipes
from sidmill.cli import app
from sidmill.engine.tracker import Tracker
from sidmill.params import Params
from sidmill.recipes.body_vae.obj import write_obj
from sidmill.recipes.models import CLASSES, built_in


def commands(command, name):
    yield name
    for place in range(sum(each.param_type_name == "argument" for each in command.params)):
        yield f"{name} argument {place}"
    yield from (f"{name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def keys(section, name):
    for key, field in section.model_fields.items():
        yield f"{name}{key}"
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if hasattr(inner, "model_fields"):
                yield from keys(inner, f"{name}{key}.")


def names(value, name):
    yield name
    if inspect.isclass(value):
        if hasattr(value, "model_fields"):
            return
        yield from (f"{name}.{field}" for field in getattr(value, "__dataclass_fields__", ()))
        for member, inner in vars(value).items():
            if member in ("__init__", "__call__", "__len__", "__getitem__") or not member.startswith("_"):
                yield from names(getattr(inner, "__func__", inner), f"{name}.{member}")
    elif inspect.isfunction(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name}({each.name}{'' if each.kind >= each.KEYWORD_ONLY else f' at {place}'})"


def surface(repository, schema):
    """`schema` is what a server gives at /openapi.json."""
    from pipelines.__main__ import app as flows

    lines = [*commands(typer.main.get_command(app), "sidmill"), *commands(typer.main.get_command(flows), "pipelines")]
    lines += [f"make {each}" for each in re.findall(r"^([a-z-]+):.*## ", (repository / "Makefile").read_text(), re.M)]
    lines += keys(Params, "param ")
    for name in CLASSES:
        lines += keys(built_in(name).Params, f"param of {name} ")
    for module in (sidmill, engine, recipes):
        for name in module.__all__:
            lines += names(getattr(module, name), f"{module.__name__}.{name}")
    lines += [*names(Tracker, "Tracker"), *names(write_obj, "write_obj")]
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            lines += [f"{method} {path}", *(f"{method} {path} {each['name']}" for each in route.get("parameters", ()))]
    for name, model in schema["components"]["schemas"].items():
        lines += [f"json {name}.{key}" for key in model.get("properties", ())]
    return set(lines)
