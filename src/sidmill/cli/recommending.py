"""Commands that train the recommender and ask it."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import AsJson, Out, ParamsFile, ReleasePath, Settings
from sidmill.errors import InputError

commands = typer.Typer()
recommender = typer.Typer(help="Train a recommender to keep.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(recommender, name="recommender")


@recommender.command()
def fit(
    release: ReleasePath,
    interactions: Annotated[str, typer.Option(metavar="FILE", help="Who used which item, and when.")],
    out: Out,
    previous: Annotated[Path | None, typer.Option(metavar="MODEL", help="A recommender to carry on from.")] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Train a recommender of a release's items. Run it again to resume."""
    from sidmill.params import gather, source_name

    values = gather(params, settings or ())
    from sidmill.commands.recommend import fit_values, model_of

    model = model_of(fit_values(release, interactions, out, previous, values, source_name(params, settings)))
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0":
        facts = model.facts
        carried = f", carried on from {facts.previous}" if facts.previous else ""
        typer.echo(
            f"Recommender {model.name}: {len(model.items.ids):,} items of release {facts.release}, "
            f"{facts.interactions:,} training interactions{carried}.\n"
            f"It is in {out}. Checkpoints and curves are in {out}.work, which you may delete."
        )


@commands.command()
def recommend(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A recommender folder.")],
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", help="The items of --history.")] = None,
    history: Annotated[
        bool, typer.Option("--history", help="Recommend for the keys that follow, oldest first.")
    ] = False,
    interactions: Annotated[str | None, typer.Option(metavar="FILE", help="Recommend for each of its users.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.parquet", help="The table for --interactions.")] = None,
    release: Annotated[
        Path | None, typer.Option("--release", metavar="RELEASE", help="A newer release, whose items to recommend.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="How many items each.")] = 10,
    params: ParamsFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Recommend items for one history, or for every user of a log."""
    if history == bool(interactions) or bool(interactions) != bool(out) or (keys and not history):
        raise InputError("recommend: give either --history KEY..., or --interactions FILE and --out FILE.parquet.")
    if (
        out
        and interactions
        and (out.suffix != ".parquet" or out.is_dir() or out.resolve() == Path(interactions).resolve())
    ):
        raise InputError(f"--out {out}: name a .parquet file other than the interactions.")
    from sidmill.params import gather, parse, source_name

    data = parse(gather(params, settings or ()), source_name(params, settings)).data
    from sidmill.commands.recommend import Recommender, recommend_for_log, titles_of, unknown_keys
    from sidmill.evaluate.summary import printable

    loaded = Recommender.load(model).on(release) if release else Recommender.load(model)
    if out:
        users = recommend_for_log(loaded, data.model_copy(update={"interactions": str(interactions)}), top, out)
        typer.echo(f"Wrote {out}, with recommendations for {users:,} users.", err=True)
        return
    if unknown := unknown_keys(loaded, keys or ()):
        note = f'Passed over {len(unknown):,} key(s) that release {loaded.release} lacks, first "{unknown[0]}".'
        typer.echo(printable(note), err=True)
    (found,) = loaded.recommend([keys or ()], top)
    titles = titles_of(loaded, found)
    if as_json:
        answer = {"release": loaded.release, "recommender": loaded.name, "keys": found, "titles": titles}
        typer.echo(json.dumps(answer | {"unknown": unknown}))
    else:
        for key, title in zip(found, titles, strict=True):
            typer.echo(f"{printable(key)}\t{printable(title)}".rstrip("\t"))
