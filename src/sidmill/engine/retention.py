"""Which checkpoints to keep: a pure function of the checkpoint list, shared by the loop and by `prune`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sidmill.engine.checkpoint import Checkpoint


@dataclass(frozen=True)
class Watch:
    """A metric of `Recipe.evaluate` by which checkpoints are ranked."""

    metric: str
    higher_is_better: bool = False

    def cost(self, metrics: Mapping[str, float]) -> float | None:
        """The metric, signed so that lower is better. None if it is absent or not finite."""
        value = metrics.get(self.metric, math.nan)
        if not math.isfinite(value):
            return None
        return -value if self.higher_is_better else value


def ranked(candidates: Iterable[Checkpoint], watch: Watch) -> list[Checkpoint]:
    """The candidates that have the watched metric, best first. A tie goes to the later step."""
    scored = [candidate for candidate in candidates if watch.cost(candidate.metrics) is not None]
    return sorted(scored, key=lambda candidate: (watch.cost(candidate.metrics), -candidate.step))


def retained(checkpoints: Sequence[Checkpoint], watches: Iterable[Watch], keep_newest: int, keep_best: int) -> set[int]:
    """The steps to keep: the newest `keep_newest`, and the best `keep_best` of each watch.

    A spare checkpoint is one saved by the clock or on a signal. It never displaces a planned one, and goes once a
    planned one follows it, so what a run leaves behind does not depend on timing or on interruptions. Nor does an
    evaluation that is off schedule displace a best one, which a run that continues this one will need.
    """
    planned = sorted(c.step for c in checkpoints if not c.spare)
    spares = sorted(c.step for c in checkpoints if c.spare and c.step > max(planned, default=-1))
    scheduled = [c for c in checkpoints if not c.off_schedule]
    best = {c.step for watch in watches for among in (checkpoints, scheduled) for c in ranked(among, watch)[:keep_best]}
    return {*planned[-keep_newest:], *spares[-keep_newest:], *best}
