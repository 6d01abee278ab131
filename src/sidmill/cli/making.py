"""Commands that make releases and models, and compare releases."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import AsJson, Out, ParamsFile, Settings
from sidmill.recipes.models import CLASSES

commands = typer.Typer()

INPUT = typer.Argument(metavar="INPUT", help="A catalog: a table or a matrix, as a path or an address such as s3://.")
KEYS = "A key, or @FILE with one on each line. May be repeated."


@commands.command()
def fit(
    catalog: Annotated[str, INPUT],
    out: Out,
    interactions: Annotated[str | None, typer.Option(metavar="FILE", help="Who used which item, and when.")] = None,
    previous: Annotated[Path | None, typer.Option(metavar="RELEASE", help="A release whose IDs to keep.")] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Give every item of a catalog a semantic ID. Run it again to resume."""
    from sidmill.commands.fit import fit_values
    from sidmill.evaluate.summary import summary
    from sidmill.params import gather, source_name

    values = gather(params, settings or ())
    release = fit_values(catalog, out, interactions, previous, values, source_name(params, settings))
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0":
        typer.echo(summary(release, release.metrics))
        typer.echo(f"\nThe release is in {out}. Checkpoints and curves are in {out}.work, which you may delete.")


@commands.command()
def add(
    release: Annotated[Path, typer.Argument(metavar="RELEASE", help="The release to add to. It is not changed.")],
    out: Out,
    catalog: Annotated[str | None, INPUT] = None,
    retire: Annotated[list[str] | None, typer.Option(metavar="KEY", help=f"An item that leaves. {KEYS}")] = None,
    reassign: Annotated[list[str] | None, typer.Option(metavar="KEY", help=f"An item to give a new ID. {KEYS}")] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Add, edit, retire and reassign items, with no training. No other ID moves."""
    from sidmill.catalog.source import listed_keys
    from sidmill.commands.add import add_values
    from sidmill.params import gather, source_name
    from sidmill.release.diff import describe, diff
    from sidmill.release.release import load

    values, source, parent = gather(params, settings or ()), source_name(params, settings), load(release)
    made = add_values(
        parent, catalog, out, None, listed_keys(retire or ()), listed_keys(reassign or ()), values, source
    )
    typer.echo(describe(diff(parent, made)))
    typer.echo(f"\nThe release is in {out}.")


@commands.command()
def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A release.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="Another release.")],
    as_json: AsJson = False,
) -> None:
    """Say what changed between any two releases."""
    from sidmill.release import diff as difference
    from sidmill.release.release import load

    found = difference.diff(load(old), load(new))
    typer.echo(json.dumps(found) if as_json else difference.describe(found))


@commands.command()
def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=f"{', '.join(CLASSES)}, or my_module:MyRecipe.")],
    out: Out,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Train a recipe on the engine. Run it again to resume."""
    from sidmill.params import gather, source_name

    values, source = gather(params, settings or ()), source_name(params, settings)
    if recipe == "semantic_ids":
        from sidmill.commands.fit import fit_values
        from sidmill.evaluate.summary import summary

        release = fit_values(None, out, None, None, values, source)
        typer.echo(summary(release, release.metrics))
        return
    from sidmill.commands.train import train_recipe
    from sidmill.evaluate.summary import headline_text

    if metrics := train_recipe(recipe, out, values, source=source):
        if headline := metrics["headline"]:
            typer.echo(headline_text(headline))
        typer.echo(f"The weights and metrics.json are in {out}.")
