"""Keeping the champion in step with the data: what to do, and whether the result may be promoted."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

from sidmill.catalog.orders import DAY
from sidmill.catalog.split import newest
from sidmill.errors import InputError
from sidmill.evaluate.summary import counts_text
from sidmill.gate.checks import Check, accepted, failures, table, tally
from sidmill.gate.record import Night, make_record, record_of, with_record
from sidmill.gate.releases import check_ids, check_sizes
from sidmill.params import Params
from sidmill.project import champion, layout, recommending, team
from sidmill.project.semantic_ids import SemanticIdsPipeline, load_prepared
from sidmill.release.diff import diff
from sidmill.release.release import Release, load
from sidmill.stages.identity import changed_since
from sidmill.stages.parent import checked_lineage
from sidmill.stages.prepare import Prepared

if TYPE_CHECKING:
    from sidmill.gate.scores import Tonight
    from sidmill.recommender.model import Model

RAISE = "If the data is right, raise that limit in params.yaml for one run."
MEND = "Mend the log, or if it is right, run `make retrain ACCEPT=1` once."

Action = Literal["keep", "refuse", "append", "train"]


def decide(
    changed: set[str] | None,
    rolled_back: bool,
    drift: float | None,
    max_drift: float,
    force: bool,
    needs_log: bool = False,
) -> tuple[Action, str]:
    """What to do, and why.

    `changed` names the inputs that differ from the champion's, and is None without a champion. `rolled_back` says that
    a release of this very data was withdrawn. `drift` is that of the parent on today's data, and None without a parent.
    With `needs_log`, new interactions alone are worth a release: for its recommender, or to record an accepted change.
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
    if changed is not None and changed <= {"interactions", "times", "queries", "related"} and not needs_log:
        return "keep", f"No item has changed, and {measured}"
    return "append", f"Appended with no training, as {measured}"


@dataclass(frozen=True)
class Plan:
    action: Action  # for "train", the flow runs the pipeline before the gate
    reason: str
    params: Params
    inputs: dict[str, str]
    data_checks: list[Check]
    appended: Release | None  # the parent on today's data: the candidate, or what a trained one must match
    force: bool = False
    tonight: "Tonight | None" = None  # if the parent has a recommender to judge
    night: Night = field(default_factory=dict)  # that one's figures on the new rows


def _changes(params: Params, prepared: Prepared) -> tuple[set[str] | None, bool]:
    """`changed` and `rolled_back`, for `decide`."""
    if not (current := champion.champion()):
        return None, False
    changed = changed_since(current, prepared.items, prepared.inputs)
    if params.recommender.keep and not recommending.has_recommender(current.name):
        changed.add("recommender")
    return changed, champion.was_withdrawn(current, prepared.inputs)


def _ends_unread(prepared: Prepared) -> bool:
    """Whether reading left out all of the log's last day, as for respelt keys. The data then only seems unchanged."""
    log = prepared.interactions
    if log is None or not log.dated or (last := newest(log)) is None:
        return False
    return bool((log.left_out["time"] // DAY > last // DAY).any())


def nothing_to_retrain() -> str | None:
    """What the retrain flow would say, if it can be seen without running a stage that it has nothing to do."""
    if not (champion.champion() and SemanticIdsPipeline().is_current("prepare")):
        return None
    params = layout.read_params()
    prepared = load_prepared(params)
    action, reason = decide(*_changes(params, prepared), None, params.retrain.max_drift, force=False)
    if action != "keep" or _ends_unread(prepared):
        return None
    champion.sync_champion()
    return gate(Plan(action, reason, params, {}, [], None)).message


def plan_retrain(force: bool = False, accept: bool = False) -> Plan:
    """Decide from the output of the stage prepare. With `accept`, an unusual log is taken to be right."""
    params = layout.read_params()
    prepared = load_prepared(params)
    changed, rolled_back = _changes(params, prepared)
    action, reason = decide(changed, rolled_back, None, params.retrain.max_drift, force)
    if (action == "keep" and not _ends_unread(prepared)) or not (parent := champion.previous_release(params)):
        return Plan(action, reason, params, prepared.inputs, [], None)
    from sidmill.gate.log import check_log
    from sidmill.stages.assign import append
    from sidmill.stages.evaluate import evaluate

    log, before, judged = prepared.interactions, record_of(parent), accepted if accept else list
    sizes, found = check_sizes(params, prepared, parent), []
    if log is not None:
        found = judged(check_log(before, parent.table("ids")["key"], log, prepared.items["key"], params.retrain))
    if failures(sizes + found):
        return Plan("refuse", RAISE if failures(sizes) else MEND, params, prepared.inputs, sizes + found, None)

    appended = evaluate(params, prepared, append(params, prepared, checked_lineage(params, prepared, parent)))
    tonight, night = None, Night()
    if log is not None and params.recommender.keep and (model := recommending.stored(parent)):
        from sidmill.gate.scores import Tonight, judge_champion

        scored, night = judge_champion(tonight := Tonight(log, before, model, appended))
        if failures(found := found + judged(scored)):
            return Plan("refuse", MEND, params, prepared.inputs, sizes + found, None)
    if any(check.verdict == "accepted" for check in found):
        night["accepted"] = 1
    drift, needs_log = appended.metrics["drift"], params.recommender.keep or "accepted" in night
    action, reason = decide(changed, rolled_back, drift, params.retrain.max_drift, force, needs_log)
    return Plan(action, reason, params, prepared.inputs, sizes + found, appended, force, tonight, night)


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
        message = plan.reason + stays + tally(plan.data_checks)
        return Outcome("unchanged", message, table(plan.data_checks) if plan.data_checks else "")
    if plan.action == "refuse":
        message = f"The gate refused the data: {failures(plan.data_checks)}. {plan.reason}{stays}"
        return Outcome("refused", message, table(plan.data_checks))
    trained = plan.action == "train"
    candidate, parent = load(layout.RELEASE) if trained else plan.appended, champion.previous_release(plan.params)
    assert candidate is not None
    if layout.read_params() != plan.params or candidate.manifest["inputs"] != plan.inputs:
        raise InputError(f"{layout.PARAMS} or the data changed during the run, so nothing is promoted. Run it again.")
    prepared, recommender, night, note = load_prepared(plan.params), None, plan.night, ""
    baseline, advice = plan.appended if trained else None, "If that is acceptable, loosen its limit in params.yaml."
    found = plan.data_checks + check_ids(plan.params, prepared, candidate, parent, baseline, layout.work())
    if plan.tonight and not failures(found):
        from sidmill.gate.scores import next_model, standing

        choice = next_model(plan.tonight, candidate, recommending.trainer(plan.params, candidate), night, plan.force)
        recommender, note = choice.model, choice.note + standing(night)
        found, night = [*found, choice.check], night | choice.figures
    elif plan.params.recommender.keep and not failures(found):
        # After the stage recommender, its runs are finished, and this only reads them.
        recommender, night = (
            recommending.fit(plan.params, candidate, prepared.interactions, None),
            night | {"afresh": 1},
        )
    details = f"{_counts(candidate, parent)}\n\n{table(found)}"
    if failed := failures(found):
        return Outcome("refused", f"The gate refused release {candidate.name}: {failed}. {advice}{stays}", details)
    if prepared.interactions is not None:
        record = make_record(prepared.interactions, prepared.items["key"], record_of(parent), night)
        candidate = with_record(candidate, record)
    message = f"Release {candidate.name} is the champion. {plan.reason} Items: {counts_text(candidate.metrics)}."
    return Outcome("promoted", message + note + tally(found), details, candidate, recommender)


def promote(outcome: Outcome, share: bool = False) -> None:
    """Make the release that passed the gate the champion. With `share`, push it to DVC's remote and to git."""
    assert outcome.release is not None
    push = partial(team.push, f"Promote {outcome.release.name}") if share else None
    champion.promote(outcome.release, outcome.recommender, push)


def _counts(candidate: Release, parent: Release | None) -> str:
    if parent is None:
        return f"{len(candidate):,} items."
    change = diff(parent, candidate)
    counts = ", ".join(f"{change[name]:,} {name}" for name in ("added", "removed", "edited", "moved"))
    return f"{len(candidate):,} items. Against its parent: {counts}."
