"""`sidmill train`."""

from typing import Annotated

import typer

from sidmill.cli.options import Out, ParamsFile, Settings
from sidmill.recipes.models import CLASSES


def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=f"{', '.join(CLASSES)}, or my_module:MyRecipe.")],
    out: Out,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Train a recipe on the engine. Run it again to resume."""
    from sidmill.params import gather

    given = gather(params, settings)
    if recipe == "semantic_ids":
        from sidmill.commands.fit import fit_catalog
        from sidmill.evaluate.summary import summary

        release = fit_catalog(given, out)
        typer.echo(summary(release, release.metrics))
        return
    from sidmill.commands.train import train_recipe
    from sidmill.evaluate.summary import headline_text

    if metrics := train_recipe(recipe, out, given):
        if headline := metrics["headline"]:
            typer.echo(headline_text(headline))
        typer.echo(f"The weights and metrics.json are in {out}.")
