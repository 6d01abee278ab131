"""`sidmill recommender fit`, `sidmill recommender evaluate` and `sidmill recommend`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sidmill.cli.filters import Among, CatalogFile, Exclude, Where, read_filters
from sidmill.cli.options import AsJson, Out, ParamsFile, ReleasePath, Settings
from sidmill.errors import InputError
from sidmill.storage import check_outside

if TYPE_CHECKING:
    from sidmill.commands.recommend import Answer, Recommender


def fit(
    release: ReleasePath,
    interactions: Annotated[str, typer.Option(metavar="FILE", help="Who used which item, and when.")],
    out: Out,
    previous: Annotated[Path | None, typer.Option(metavar="MODEL", help="A recommender to fine-tune.")] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Train a recommender of a release's items. Run it again to resume."""
    from sidmill.params import gather

    given = gather(params, settings)
    from sidmill.commands.out import is_main_process
    from sidmill.commands.recommend import Recommender, summary
    from sidmill.recommender.table import table

    model = Recommender.fit(release, interactions, out, previous, given)
    if is_main_process():
        typer.echo(f"{table(model.metrics or {})}\n")
        typer.echo(f"{summary(model)}\nIt is in {out}. Open {out / 'report.html'} for its figures and sample lists.")
        typer.echo(f"Checkpoints and curves are in {out}.work, which you may delete.")


def evaluate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A recommender folder.")],
    interactions: Annotated[str, typer.Option(metavar="FILE", help="The whole log, with rows that are newer.")],
    after: Annotated[
        str | None, typer.Option(metavar="DATE", help="Test what came after this, not all that it has not learnt.")
    ] = None,
    params: ParamsFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Score a recommender on the orders that it has not learnt, beside baselines."""
    from sidmill.params import gather

    given = gather(params, settings)
    from sidmill.commands.recommend import Recommender
    from sidmill.recommender.table import table

    metrics = Recommender.load(model).evaluate(interactions, after, given)
    typer.echo(json.dumps(metrics) if as_json else table(metrics))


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
    slot: Annotated[str, typer.Option(metavar="NAME", help="next, new, again, basket or similar.")] = "next",
    filter_seen: Annotated[bool | None, typer.Option(help="Leave out the history's own items.")] = None,
    exclude: Exclude = None,
    exclude_by_user: Annotated[
        str | None, typer.Option(metavar="FILE", help="A table of users and the items to leave out for each.")
    ] = None,
    among: Among = None,
    catalog: CatalogFile = None,
    where: Where = None,
    per_prefix: Annotated[
        list[int] | None, typer.Option(metavar="N", help="The most items with one first code. Repeat for later levels.")
    ] = None,
    new_items: Annotated[int, typer.Option(metavar="N", help="Places to keep for items that are new.")] = 0,
    details: Annotated[bool, typer.Option("--details", help="Give each item's score, title and reason.")] = False,
    params: ParamsFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Recommend items for one history, or for every user of a log."""
    if history == bool(interactions) or bool(interactions) != bool(out) or (keys and not history):
        raise InputError("recommend: give either --history KEY..., or --interactions FILE and --out FILE.parquet.")
    if exclude_by_user and not interactions:
        raise InputError("--exclude-by-user goes with --interactions. For one history, use --exclude.")
    if out:
        inputs = [Path(path).resolve() for path in (interactions, catalog, exclude_by_user) if path]
        if out.suffix != ".parquet" or out.is_dir() or out.resolve() in inputs:
            raise InputError(f"--out {out}: name a .parquet file other than the inputs.")
        check_outside(out)
    filters = read_filters(exclude, among, where)
    from sidmill.params import gather

    given = gather(params, settings)
    data = given.parse().data
    from sidmill.commands.recommend import Recommender, answer
    from sidmill.commands.recommend_all import recommend_all
    from sidmill.recommender.slots import Slot

    wanted = Slot.parse(slot, top, filter_seen, per_prefix, new_items)
    loaded = Recommender.load(model).on(release) if release else Recommender.load(model)
    loaded = loaded.with_catalog(catalog, given) if catalog else loaded
    if out:
        data = data.model_copy(update={"interactions": interactions})
        users, short = recommend_all(loaded, data, wanted, out, *filters, details, exclude_by_user)
        note = f" For {short:,} of them, fewer than {top:,} items qualify." * bool(short)
        typer.echo(f"Wrote {out}, with recommendations for {users:,} users.{note}", err=True)
    else:
        _show(loaded, answer(loaded, [keys or ()], wanted, *filters, details=True), top, details, as_json)


def _show(recommender: "Recommender", answer: "Answer", top: int, details: bool, as_json: bool) -> None:
    from sidmill.evaluate.summary import printable

    found, unknown = answer.details[0], answer.unknown
    if unknown:
        note = f'Passed over {len(unknown):,} key(s) that release {recommender.release} lacks, first "{unknown[0]}".'
        typer.echo(printable(note), err=True)
    if len(found) < top:
        typer.echo(f"Only {len(found):,} item(s) qualify.", err=True)
    if as_json:
        reply = {"release": recommender.release, "recommender": recommender.name, "keys": answer.keys[0]}
        more = {"titles": [each.title or "" for each in found], "unknown": unknown}
        typer.echo(json.dumps(reply | more | ({"details": [each._asdict() for each in found]} if details else {})))
        return
    for each in found:
        cells = [each.key, each.title or "", *[f"{each.score:.3f}", each.reason] * details]
        typer.echo("\t".join(map(printable, cells)).rstrip("\t"))
