"""`make demo-retrain`: the demo catalog as it grew, with a tokenizer that is frozen, budgeted or made afresh."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path

from sidmill.commands.fit import fit_prepared
from sidmill.params.data import DEMO, DataParams
from sidmill.params.schema import Params, ReleaseParams
from sidmill.release.diff import diff
from sidmill.release.release import Release
from sidmill.stages.assign import append
from sidmill.stages.evaluate import evaluate
from sidmill.stages.parent import checked_lineage
from sidmill.stages.prepare import prepare
from sidmill.storage import write_json

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
YEARS = range(2007, 2017)
YEARS_BETWEEN_SCRATCH = 3  # these fits need no predecessor, so skipping some only saves time
WAYS = ("frozen", "budgeted", "from scratch")


@dataclass(frozen=True)
class Row:
    year: int
    way: str
    items: int
    neighbour_recall: float
    explained_variance: float
    churn: float  # the share of the last release's items whose ID changed


def replay(params: Params, folder: Path, years: Sequence[int] = YEARS) -> str:
    """Make a release each way at the end of each year, write the figures and their plot, and return them as text."""
    rows: list[Row] = []
    last: dict[str, Release] = {}
    for year in years:
        data = DataParams(as_of=date(year, 12, 31), interactions=DEMO if params.data.interactions == DEMO else None)
        budget = ReleaseParams(select=params.release.select, max_churn=params.release.max_churn)
        params = params.model_copy(update={"data": data, "release": budget})
        prepared = prepare(params)
        if not last:
            now = dict.fromkeys(WAYS, fit_prepared(params, prepared, None, folder))
        else:
            now = {
                "frozen": evaluate(
                    params, prepared, append(params, prepared, checked_lineage(params, prepared, last["frozen"]))
                )
            }
            now["budgeted"] = fit_prepared(params, prepared, last["budgeted"], folder)
            if (years[-1] - year) % YEARS_BETWEEN_SCRATCH == 0:
                now["from scratch"] = fit_prepared(params, prepared, None, folder)
        for way, release in now.items():
            churn = 1 - diff(last[way], release)["unchanged"] if last else 0.0
            figures = release.metrics["neighbour_recall"], release.metrics["explained_variance"]
            rows.append(Row(year, way, len(release), *figures, churn))
        last |= now
        log.info(f"{year} is done: {years.index(year) + 1} of {len(years)} years.")
    write_json(folder / "replay.json", {"format_version": FORMAT_VERSION, "rows": [asdict(row) for row in rows]})
    _draw(folder / "replay.png", rows, params.release.max_churn)
    return f"{_table(rows, params.release.max_churn)}\nThe plot is {folder / 'replay.png'}."


def _table(rows: Sequence[Row], budget: float) -> str:
    lines = ["", f"{'':13}{''.join(f'{way:>18}' for way in WAYS)}", f"year    items{'    recall   churn' * len(WAYS)}"]
    years = sorted({row.year for row in rows})
    for year in years:
        shown = [row for row in rows if row.year == year]
        cells = "".join(f"{row.neighbour_recall:10.4f}{row.churn:8.2%}" for row in shown)
        lines.append(f"{year}{shown[0].items:9,}{cells}")
    most = max(row.churn for row in rows if row.way == "budgeted")
    frozen, budgeted, scratch = (row.neighbour_recall for row in rows[-len(WAYS) :])
    return "\n".join(
        [
            *lines,
            "",
            f"Over {len(years)} budgeted releases, the most churn was {most:.2%}, of {budget:.2%} allowed.",
            f"Last neighbour recall against from scratch: budgeted {budgeted - scratch:+.4f}, "
            f"frozen {frozen - scratch:+.4f}.",
        ]
    )


def _draw(path: Path, rows: Sequence[Row], budget: float) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    titles = {
        "neighbour_recall": "Neighbour recall",
        "explained_variance": "Explained variance",
        "churn": "Old IDs changed",
    }
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for way in WAYS:
            shown = [row for row in rows if row.way == way][name == "churn" :]
            axes.plot([row.year for row in shown], [getattr(row, name) for row in shown], marker="o", label=way)
        axes.set_title(title)
        axes.xaxis.get_major_locator().set_params(integer=True)
    axes.axhline(budget, color="grey", linestyle=":", label="budget")
    axes.set_yscale("symlog", linthresh=0.01)
    axes.set_ylim(-0.001, 1.3)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend()
    figure.savefig(path)
