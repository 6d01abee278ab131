"""Keeping the champion in step with the data: what to do, and whether the result may be promoted."""

import logging
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Literal

import polars as pl

from sidmill.catalog.hashes import text_hashes
from sidmill.errors import InputError
from sidmill.evaluate.summary import counts_text
from sidmill.ids.prefixes import collision_rate
from sidmill.params import Params
from sidmill.project import champion, layout, recommending, team
from sidmill.project.semantic_ids import SemanticIdsPipeline, load_prepared
from sidmill.release.diff import diff
from sidmill.release.lineage import Lineage
from sidmill.release.release import Release, load, table_of
from sidmill.stages.identity import changed_since
from sidmill.stages.parent import lineage_of
from sidmill.stages.prepare import Prepared

if TYPE_CHECKING:
    from sidmill.recommender.model import Model

log = logging.getLogger("sidmill")

Action = Literal["keep", "refuse", "append", "train"]


def decide(
    changed: set[str] | None,
    rolled_back: bool,
    drift: float | None,
    max_drift: float,
    force: bool,
    recommends: bool = False,
) -> tuple[Action, str]:
    """What to do, and why.

    `changed` names the inputs that differ from the champion's, and is None without a champion. `rolled_back` says that
    a release of this very data was withdrawn. `drift` is that of the parent on today's data, and None without a parent.
    If the project `recommends`, new interactions alone are worth a release, since a recommender comes with each.
    """
    if changed is not None and not force and (rolled_back or not changed):
        return "keep", f"The data has not changed{' since the rollback' if changed else ''}."
    if drift is None:
        return "train", "Trained, as it is the first release."
    if force:
        return "train", "Trained, as it was asked for."
    measured = f"drift is {drift:.4f}, {'over' if drift > max_drift else 'within'} retrain.max_drift of {max_drift:g}."
    if drift > max_drift:
        return "train", f"Trained, as {measured}"
    if changed is not None and changed <= {"interactions", "times"} and not recommends:
        return "keep", f"No item has changed, and {measured}"
    return "append", f"Appended with no training, as {measured}"


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    passed: bool

    def __str__(self) -> str:
        if ".max_" in self.name:
            what = self.name.partition(".max_")[2].replace("_", " ")
            return f"{self.value:.1%} {what}, where {self.name} allows {self.limit:.1%}"
        side = "above" if self.value > self.limit else "below"
        return f"{self.name} is {self.value:.4f}, {side} the limit of {self.limit:.4f}"


@dataclass(frozen=True)
class Plan:
    action: Action  # for "train", the flow runs the pipeline before the gate
    reason: str
    params: Params
    inputs: dict[str, str]
    data_checks: list[Check]
    appended: Release | None  # the parent on today's data: the candidate, or what a trained one must match


def _changes(params: Params, prepared: Prepared) -> tuple[set[str] | None, bool]:
    """`changed` and `rolled_back`, for `decide`."""
    if not (current := champion.champion()):
        return None, False
    changed = changed_since(current, prepared.items, prepared.inputs)
    if params.recommend.keep and not recommending.has_recommender(current.name):
        changed.add("recommender")
    return changed, champion.was_withdrawn(current, prepared.inputs)


def nothing_to_retrain() -> str | None:
    """What the retrain flow would say, if it can be seen without running a stage that it has nothing to do."""
    if not (champion.champion() and SemanticIdsPipeline().is_current("prepare")):
        return None
    params = layout.read_params()
    action, reason = decide(*_changes(params, load_prepared(params)), None, params.retrain.max_drift, force=False)
    if action != "keep":
        return None
    champion.sync_champion()
    return gate(Plan(action, reason, params, {}, [], None)).message


def plan_retrain(force: bool = False) -> Plan:
    """Decide from the output of the stage prepare."""
    params = layout.read_params()
    prepared, recommends = load_prepared(params), params.recommend.keep
    changed, rolled_back = _changes(params, prepared)
    action, reason = decide(changed, rolled_back, None, params.retrain.max_drift, force)
    parent = champion.previous_release(params) if action != "keep" else None
    appended, found = None, data_checks(params, prepared, parent) if parent else []
    if not all(check.passed for check in found):
        action, reason = "refuse", "If the data is right, raise that limit in params.yaml for one run."
    elif parent:
        from sidmill.stages.assign import append
        from sidmill.stages.evaluate import evaluate

        appended = evaluate(params, prepared, append(params, prepared, lineage_of(params, prepared, parent)))
        drift = appended.metrics["drift"]
        action, reason = decide(changed, rolled_back, drift, params.retrain.max_drift, force, recommends)
    return Plan(action, reason, params, prepared.inputs, found, appended)


@dataclass(frozen=True)
class Outcome:
    status: Literal["unchanged", "refused", "promoted"]  # "promoted" is true once `promote` has had it
    message: str
    details: str = ""  # Markdown of figures and hashes alone, so that no text from the catalog can become markup
    release: Release | None = None
    recommender: "Model | None" = None


def gate(plan: Plan) -> Outcome:
    """Judge the candidate that `plan` calls for."""
    stays = f" The champion stays {current.name}." if (current := champion.champion()) else ""
    if plan.action == "keep":
        return Outcome("unchanged", plan.reason + stays)
    if plan.action == "refuse":
        message = f"The gate refused the data: {_failed(plan.data_checks)}. {plan.reason}{stays}"
        return Outcome("refused", message, _table(plan.data_checks))
    trained = plan.action == "train"
    candidate, parent = load(layout.RELEASE) if trained else plan.appended, champion.previous_release(plan.params)
    assert candidate is not None
    if layout.read_params() != plan.params or candidate.manifest["inputs"] != plan.inputs:
        raise InputError(f"{layout.PARAMS} or the data changed during the run, so nothing is promoted. Run it again.")
    prepared, recommender = load_prepared(plan.params), None
    found = checks(plan.params, prepared, candidate, parent, plan.appended if trained else None)
    if plan.params.recommend.keep and not _failed(found):
        # After the stage recommender, its runs are finished, and this only reads them.
        recommender = recommending.carry(plan.params, candidate, prepared.interactions, parent)
        found += _recommender_checks(plan, prepared, recommender, recommending.stored(parent))
    details = f"{_counts(candidate, parent)}\n\n{_table([*plan.data_checks, *found])}"
    if failed := _failed(found):
        return Outcome("refused", f"The gate refused release {candidate.name}: {failed}.{stays}", details)
    message = f"Release {candidate.name} is the champion. {plan.reason} Items: {counts_text(candidate.metrics)}."
    return Outcome("promoted", message, details, candidate, recommender)


def promote(outcome: Outcome, share: bool = False) -> None:
    """Make the release that passed the gate the champion. With `share`, push it to DVC's remote and to git."""
    assert outcome.release is not None
    push = partial(team.push, f"Promote {outcome.release.name}") if share else None
    champion.promote(outcome.release, outcome.recommender, push)


def data_checks(params: Params, prepared: Prepared, parent: Release) -> list[Check]:
    """Whether today's data is whole, judged by the parent's. Each check is named for the param that limits it."""
    lineage, limits = Lineage.of(parent, prepared.items, prepared.positional), params.retrain
    found = {
        "release.max_retired": (lineage.leaving.mean(), params.release.max_retired),
        "retrain.max_added": (lineage.new.sum() / len(parent), limits.max_added),
        "retrain.max_emptied": (_empty(prepared.items) - _empty(table_of(parent, "items")), limits.max_emptied),
    }
    if before := parent.metrics.get("interactions"):
        now = 0 if prepared.interactions is None else len(prepared.interactions)
        found["retrain.max_lost_interactions"] = (1 - now / before, limits.max_lost_interactions)
    return [Check(name, max(float(share), 0), limit, share <= limit) for name, (share, limit) in found.items()]


def _empty(items: pl.DataFrame) -> float:
    """The share of items with no text, or with a vector of zeros. Those hash to constants."""
    return int(items["content"].is_in([0, int(text_hashes(pl.Series([""]))[0])]).sum()) / len(items)


def checks(
    params: Params, prepared: Prepared, candidate: Release, parent: Release | None, baseline: Release | None
) -> list[Check]:
    """A candidate that was trained must match `baseline`: its parent on the same data."""
    collisions = collision_rate(candidate.ids)
    found = [Check("collision_rate", collisions, 0, collisions == 0)]
    if parent is not None:
        change, budget = diff(parent, candidate), params.release.max_churn
        asked = table_of(candidate, "migration")["reason"].is_in(["regrouped", "reassigned"]).sum()  # by the user
        churn = Fraction(change["moved"] - int(asked), max(change["common"], 1))
        found.append(Check("churn", float(churn), budget, churn <= Fraction(str(budget))))
    if baseline is not None:
        figures, before = (_figures(params, prepared, release) for release in (candidate, baseline))
        for name, tolerance in params.retrain.tolerances.items():
            if name not in figures:
                raise InputError(f"retrain.tolerances: {name} needs interactions. Set data.interactions, or drop it.")
            least = round(before[name] - tolerance, 8)
            found.append(Check(name, figures[name], least, figures[name] >= least))
    return found


def _recommender_checks(plan: Plan, prepared: Prepared, new: "Model", old: "Model | None") -> list[Check]:
    """The new one must match the champion's, put on today's catalog with no training."""
    if old is None or plan.appended is None:
        return []
    now, before = (
        recommending.score(plan.params, each, prepared.interactions) for each in (new, old.on(plan.appended))
    )
    if not now:
        log.warning("prepare.split holds no interactions out, so the gate cannot judge the recommender.")
        return []
    least = round(before["recall_10"] - plan.params.retrain.max_recall_loss, 8)
    return [Check("the recommender's recall_10", now["recall_10"], least, now["recall_10"] >= least)]


def _figures(params: Params, prepared: Prepared, release: Release) -> dict[str, float]:
    """The release's metrics and, if a tolerance names one of the retriever's, those too."""
    if prepared.interactions is None or params.retrain.tolerances.keys() <= release.metrics.keys():
        return release.metrics
    from sidmill.stages.recommend import recommend

    return release.metrics | recommend(release.ids, prepared.interactions, params, layout.work())["retriever"]


def _failed(found: list[Check]) -> str:
    return "; ".join(str(check) for check in found if not check.passed)


def _counts(candidate: Release, parent: Release | None) -> str:
    if parent is None:
        return f"{len(candidate):,} items."
    change = diff(parent, candidate)
    counts = ", ".join(f"{change[name]:,} {name}" for name in ("added", "removed", "edited", "moved"))
    return f"{len(candidate):,} items. Against its parent: {counts}."


def _table(found: list[Check]) -> str:
    rows = [f"| `{c.name}` | {c.value:.4f} | {c.limit:.4f} | {'ok' if c.passed else 'FAILED'} |" for c in found]
    return "\n".join(["| check | found | limit | |", "|---|---|---|---|", *rows])
