"""Keeping the champion in step with the data: what to do, and whether the result may be promoted."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from sidmill.errors import InputError
from sidmill.evaluate.summary import counts_text
from sidmill.ids.prefixes import collision_rate
from sidmill.params import Params
from sidmill.project import champion, layout
from sidmill.project.semantic_ids import load_prepared
from sidmill.release.diff import diff
from sidmill.release.release import Release, load, table_of
from sidmill.stages.identity import changed_since
from sidmill.stages.parent import lineage_of
from sidmill.stages.prepare import Prepared

Action = Literal["keep", "append", "train"]


def decide(
    changed: set[str] | None, rolled_back: bool, drift: float | None, max_drift: float, force: bool
) -> tuple[Action, str]:
    """What to do, and why.

    `changed` names the inputs that differ from the champion's, and is None without a champion. `rolled_back` says that
    a release of this very data was withdrawn. `drift` is that of the parent on today's data, and None without a parent.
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
    if changed is not None and changed <= {"interactions", "times"}:
        return "keep", f"No item has changed, and {measured}"
    return "append", f"Appended with no training, as {measured}"


@dataclass(frozen=True)
class Plan:
    action: Action  # for "train", the flow runs the pipeline before the gate
    reason: str
    params: Params
    inputs: dict[str, str]
    appended: Release | None  # the parent on today's data: the candidate, or what a trained one must match


def plan_retrain(force: bool = False) -> Plan:
    """Decide from the output of the stage prepare."""
    params, current = layout.read_params(), champion.champion()
    prepared = load_prepared(params)
    changed = changed_since(current, prepared.items, prepared.inputs) if current else None
    rolled_back = bool(current and champion.was_withdrawn(current, prepared.inputs))
    action, reason = decide(changed, rolled_back, None, params.retrain.max_drift, force)
    appended = None
    if action != "keep" and (parent := champion.previous_release(params)):
        from sidmill.stages.assign import append
        from sidmill.stages.evaluate import evaluate

        appended = evaluate(prepared, append(params, prepared, lineage_of(params, prepared, parent)))
        action, reason = decide(changed, rolled_back, appended.metrics["drift"], params.retrain.max_drift, force)
    return Plan(action, reason, params, prepared.inputs, appended)


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    passed: bool

    def __str__(self) -> str:
        side = "above" if self.value > self.limit else "below"
        return f"{self.name} is {self.value:.4f}, {side} the limit of {self.limit:.4f}"


@dataclass(frozen=True)
class Outcome:
    status: Literal["unchanged", "refused", "promoted"]  # "promoted" is true once `promote` has had it
    message: str
    details: str = ""  # Markdown of figures and hashes alone, so that no text from the catalog can become markup
    release: Release | None = None


def gate(plan: Plan) -> Outcome:
    """Judge the candidate that `plan` calls for."""
    stays = f" The champion stays {current.name}." if (current := champion.champion()) else ""
    if plan.action == "keep":
        return Outcome("unchanged", plan.reason + stays)
    trained = plan.action == "train"
    candidate, parent = load(layout.RELEASE) if trained else plan.appended, champion.previous_release(plan.params)
    assert candidate is not None
    if layout.read_params() != plan.params or candidate.manifest["inputs"] != plan.inputs:
        raise InputError(f"{layout.PARAMS} or the data changed during the run, so nothing is promoted. Run it again.")
    found = checks(plan.params, Prepared.load(layout.PREPARED), candidate, parent, plan.appended if trained else None)
    details = _details(candidate, parent, found)
    if failed := [str(check) for check in found if not check.passed]:
        return Outcome("refused", f"The gate refused release {candidate.name}: {'; '.join(failed)}.{stays}", details)
    message = f"Release {candidate.name} is the champion. {plan.reason} Items: {counts_text(candidate.metrics)}."
    return Outcome("promoted", message, details, candidate)


def promote(outcome: Outcome) -> None:
    """Make the release that passed the gate the champion."""
    assert outcome.release is not None
    champion.promote(outcome.release)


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


def _figures(params: Params, prepared: Prepared, release: Release) -> dict[str, float]:
    """The release's metrics and, if a tolerance names one of the retriever's, those too."""
    if prepared.interactions is None or params.retrain.tolerances.keys() <= release.metrics.keys():
        return release.metrics
    from sidmill.stages.recommend import recommend

    return release.metrics | recommend(release.ids, prepared.interactions, params, layout.work())["retriever"]


def _details(candidate: Release, parent: Release | None, found: list[Check]) -> str:
    lines = [f"{len(candidate):,} items."]
    if parent is not None:
        change = diff(parent, candidate)
        counts = ", ".join(f"{change[name]:,} {name}" for name in ("added", "removed", "edited", "moved"))
        lines.append(f"Against its parent: {counts}.")
    lines += ["", "| check | candidate | limit | |", "|---|---|---|---|"]
    lines += [f"| `{c.name}` | {c.value:.4f} | {c.limit:.4f} | {'ok' if c.passed else 'FAILED'} |" for c in found]
    return "\n".join(lines)
