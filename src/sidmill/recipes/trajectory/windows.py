"""Windows of history and future: their split into training, validation and test, and their batches.

A window is identified by the row of its target's present position. It is cut from one table of points when it is
needed, so no position is stored twice.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sidmill.errors import InputError, listed, quoted
from sidmill.recipes.trajectory.neighbours import neighbours
from sidmill.recipes.trajectory.params import AugmentParams
from sidmill.recipes.trajectory.tracks import NEIGHBOURS, Layout, Recording

log = logging.getLogger("sidmill")


PARTS = ("train", "validation", "test")
SHARES = (0.7, 0.1, 0.2)
SHARES_WITH_A_TEST_SCENE = (0.85, 0.15)
WITHOUT_LANES = 0.15  # the share of training windows that lose their lanes, so that a model can predict without them


def split(recordings: Sequence[Recording], layout: Layout, scene: str | None, source: str) -> dict[str, np.ndarray]:
    """The windows of each part, as rows of the recordings joined end to end."""
    windows = [whole_windows(recording, layout) for recording in recordings]
    starts = np.cumsum([0, *(len(recording.frame) for recording in recordings)])
    counts: Counter[str] = Counter()
    for recording, rows in zip(recordings, windows, strict=True):
        counts[recording.scene] += len(rows)
    length = layout.history + layout.future
    needed = f"{length} positions in a row ({(length - 1) / layout.rate:g} s)"
    if not counts.total():
        raise InputError(f"{source}: no agent has {needed}, which one window needs. Give longer tracks.")
    if short := [name for name, count in counts.items() if not count]:
        log.warning(f"{source}: no agent in {listed(short)} has {needed}, so nothing there is used.")

    rows = np.concatenate([start + each for start, each in zip(starts, windows, strict=False)])
    if recordings[0].part:
        part, how = (
            np.repeat([PARTS.index(each.part) for each in recordings], list(map(len, windows))),
            "Split as listed",
        )
    else:
        part, how = _chosen_parts(recordings, windows, layout, _test_scene(+counts, layout, scene, source), source)
    parts = {name: rows[part == index] for index, name in enumerate(PARTS)}
    if empty := [name for name in PARTS if not len(parts[name])]:
        raise InputError(f"{source}: too little for {empty[0]}. Give more agents with {needed}.")
    sizes = ", ".join(f"{len(each):,} {name}" for name, each in parts.items())
    log.info(f"{source}: {layout.name} at {layout.rate:g} Hz. {how}. Windows: {sizes}.")
    scenes = np.unique([recording.scene for recording in recordings], return_inverse=True)[1]
    for name in ("train", "validation"):
        parts[name] = balanced(parts[name], scenes[np.searchsorted(starts, parts[name], "right") - 1])
    return parts


def _chosen_parts(
    recordings: Sequence[Recording], windows: Sequence[np.ndarray], layout: Layout, scene: str | None, source: str
) -> tuple[np.ndarray, str]:
    """Each window's part, and how they were chosen."""
    shares = SHARES_WITH_A_TEST_SCENE if scene else SHARES
    tested = np.repeat([recording.scene == scene for recording in recordings], list(map(len, windows)))
    part = np.concatenate([by_time(*pair, layout, shares) for pair in zip(recordings, windows, strict=True)])
    how = "time"
    if not np.isin(range(len(shares)), part[~tested]).all():
        how, agents = "agent, as the recordings are too short to split by time", _agents(recordings, windows)[~tested]
        if len(np.unique(agents)) < len(shares):
            raise InputError(f"{source}: too little to split. Give at least {len(shares)} agents with whole windows.")
        part[~tested] = by_agent(agents, shares)
    part[tested] = PARTS.index("test")
    held = f"Testing on scene {quoted(scene)} (data.test_scene); the rest is split" if scene else "Split"
    return part, f"{held} by {how}"


def balanced(rows: np.ndarray, scenes: np.ndarray) -> np.ndarray:
    """Repeat the windows of small scenes, so that a scene's weight is about the square root of its size."""
    sizes = np.bincount(scenes)
    return rows.repeat(np.sqrt(sizes.max() / sizes[scenes]).round().astype(int))


def whole_windows(recording: Recording, layout: Layout) -> np.ndarray:
    before, after = recording.contiguous_steps()
    return np.flatnonzero((before >= layout.history - 1) & (after >= layout.future))


def _test_scene(counts: Counter[str], layout: Layout, named: str | None, source: str) -> str | None:
    if named is None:
        # Roads differ too much for one to stand in for another. The smallest scene leaves the most to train on.
        return None if layout.on_road or len(counts) == 1 else min(counts, key=counts.__getitem__)
    if named.lower() not in counts:
        raise InputError(f"{source}: data.test_scene is {quoted(named)}, but the scenes are {listed(sorted(counts))}.")
    if len(counts) == 1:
        raise InputError(f"{source}: {quoted(named)} is the only scene. Unset data.test_scene to split it by time.")
    return named.lower()


def by_time(recording: Recording, rows: np.ndarray, layout: Layout, shares: Sequence[float]) -> np.ndarray:
    """Each window's part, or -1 if it spans a cut, so that no frame is in two parts."""
    if not len(rows):
        return rows
    present = recording.frame[rows]
    cuts = np.quantile(present, np.cumsum(shares)[:-1])
    opens = np.searchsorted(cuts, present - (layout.history - 1) * recording.step)
    closes = np.searchsorted(cuts, present + layout.future * recording.step)
    return np.where(opens == closes, opens, -1)


def by_agent(agents: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Each window's part. Every part gets at least one agent."""
    names, order = np.unique(agents, return_inverse=True)
    sizes = [max(1, round(share * len(names))) for share in shares[1:]]
    return np.repeat(range(len(shares)), [len(names) - sum(sizes), *sizes])[order]


def _agents(recordings: Sequence[Recording], windows: Sequence[np.ndarray]) -> np.ndarray:
    """For each window, a number for its target that no other recording uses."""
    targets = [each.agent[rows] for each, rows in zip(recordings, windows, strict=True)]
    return np.cumsum(np.concatenate([np.diff(each, prepend=each[:1] - 1) != 0 for each in targets]))


def tabulate(recordings: Sequence[Recording], layout: Layout) -> dict[str, np.ndarray]:
    """The recordings end to end: each row's point, the rows of its neighbours, and how far back its track goes."""
    total = sum(len(recording.frame) for recording in recordings)
    columns = max(recording.points.shape[1] for recording in recordings)
    points, before = np.full((total, columns), np.nan, np.float32), np.empty(total, np.int8)
    others, start = np.empty((total, NEIGHBOURS), np.int32), 0
    for recording in (each for each in recordings if len(each.frame)):
        rows, places = slice(start, start + len(recording.frame)), recording.points[:, :2]
        points[rows, : recording.points.shape[1]] = recording.points
        points[rows, :2] = places - np.median(places, 0)  # float32 cannot hold map coordinates
        before[rows] = recording.contiguous_steps()[0].clip(max=layout.history)
        near = neighbours(recording.frame, recording.points, layout)
        others[rows] = np.where(near < 0, -1, start + near)
        start = rows.stop
    return {"points": points, "before": before, "neighbours": others}


@dataclass(frozen=True)
class Windows:
    table: Mapping[str, np.ndarray]
    rows: np.ndarray  # of each target's present position
    layout: Layout
    augment: AugmentParams | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def subsample(self, limit: int) -> "Windows":
        """At most `limit` of them, evenly spread and not augmented."""
        chosen = np.linspace(0, len(self), min(limit, len(self)), endpoint=False).astype(int)
        return Windows(self.table, self.rows[chosen], self.layout)

    def cut(self, indices: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Histories (window, agent, time, column), with the target first and NaN for the unseen, and its future."""
        rows, points = self.rows[indices], self.table["points"]
        agents = np.column_stack([rows, self.table["neighbours"][rows]])
        ago = np.arange(self.layout.history)[::-1]
        seen = (agents >= 0)[..., None] & (ago <= self.table["before"][agents][..., None])
        histories = points.take(agents[..., None] - ago, 0, mode="clip")
        histories[~seen] = np.nan
        return histories, points.take(rows[:, None] + np.arange(1, self.layout.future + 1), 0)[..., :2]

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        histories, future = self.cut(indices)
        if self.augment:
            histories, future = augmented(histories, future, self.augment, rng)
        if histories.shape[3] > 2:
            histories[rng.random(len(histories)) < WITHOUT_LANES, ..., 2] = np.nan
        return {"histories": torch.from_numpy(histories), "future": torch.from_numpy(future)}


def augmented(
    histories: np.ndarray, future: np.ndarray, augment: AugmentParams, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Only some windows get jitter, so that the model learns to tell noisy tracks from smoothed ones."""
    count = len(future)
    stretch = (augment.scale ** rng.uniform(-1, 1, (count, 1, 1))).repeat(2, 2).astype(np.float32)
    if augment.mirror:
        stretch[rng.random(count) < 0.5, :, 0] *= -1
    histories = histories * stretch[:, None]
    noisy = rng.random(count) < augment.noisy_share
    spread = rng.uniform(0, augment.noise, (noisy.sum(), 1, 1, 1))
    histories[noisy] += spread * rng.standard_normal((len(spread), *histories.shape[1:]), np.float32)
    return histories, future * stretch
