"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ReleasePath = Annotated[Path, typer.Argument(metavar="RELEASE", help="A release folder.")]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")]
ParamsFile = Annotated[Path | None, typer.Option("--params", metavar="FILE", help="A YAML params file.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One param, such as train.epochs=20. Repeatable.")
]
Queries = Annotated[str | None, typer.Option(metavar="FILE", help="Search queries, and the items that answer them.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Shards = Annotated[Path, typer.Argument(metavar="SHARDS", help="A folder of Parquet files, or one file.")]
INPUT = typer.Argument(metavar="INPUT", help="A catalog: a table or a matrix, as a path or an address such as s3://.")
