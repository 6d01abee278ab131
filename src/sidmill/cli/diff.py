"""`sidmill diff`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import AsJson


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A release, or a recommender.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="Another of the same kind.")],
    as_json: AsJson = False,
) -> None:
    """Say what changed between any two releases, or two recommenders."""
    if any((folder / "recommender.json").exists() for folder in (old, new)):
        from sidmill.recommender import diff as models
        from sidmill.recommender.files import load_model

        found = models.diff(load_model(old), load_model(new))
        typer.echo(json.dumps(found) if as_json else models.describe(found))
        return
    from sidmill.release import diff as releases
    from sidmill.release.release import load

    found = releases.diff(load(old), load(new))
    typer.echo(json.dumps(found) if as_json else releases.describe(found))
