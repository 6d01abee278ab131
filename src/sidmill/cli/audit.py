"""`sidmill audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import AsJson, ParamsFile, Queries, Settings


def audit(
    index: Annotated[Path, typer.Argument(metavar="INDEX_OR_RELEASE", help="A release, or any tool's index.")],
    embeddings: Annotated[str | None, typer.Option(metavar="FILE", help="The items' vectors or texts.")] = None,
    interactions: Annotated[str | None, typer.Option(metavar="FILE", help="Who used which item, and when.")] = None,
    queries: Queries = None,
    recommend: Annotated[
        bool, typer.Option("--recommend", help="Also train a small retriever on the IDs, which takes minutes.")
    ] = False,
    params: ParamsFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Judge a set of semantic IDs, whichever tool made them."""
    from sidmill.commands import audit as auditing
    from sidmill.evaluate.audit import describe
    from sidmill.params import gather

    parsed = gather(params, settings).over({"data.queries": queries} if queries else {}).parse()
    found = auditing.audit(index, embeddings, interactions, parsed, recommend)
    typer.echo(json.dumps(found) if as_json else describe(found))
    if recommend and not as_json:
        from sidmill.recommender.table import table

        typer.echo(f"\n{table(found['recommendation'], 'recommender.audit')}")
