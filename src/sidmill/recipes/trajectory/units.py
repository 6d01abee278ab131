"""A file's unit of length and its frame rate, and its tracks in metres at the rate that the network takes.

Neither is guessed. What the file or the params do not state is taken to be the usual one, and must fit the tracks.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from sidmill.errors import InputError
from sidmill.recipes.trajectory.tracks import Layout, Recording

log = logging.getLogger("sidmill")

METRES = {"m": 1.0, "ft": 0.3048}
NGSIM_RATE = 10.0
LANE_WIDTHS = (2, 8)  # in metres; the most allows for an unused lane in between


def clock_rate(rows: pl.DataFrame) -> float | None:
    """The frames a second by the column `time`, if that counts milliseconds."""
    if "time" not in rows.columns:
        return None
    steps = rows.select("agent", "time", "frame").sort(pl.all()).select(pl.all().diff())
    steps = steps.filter(pl.col("agent") == 0, pl.col("frame") > 0, pl.col("time") < 10_000)
    rate = 1000 * float(steps["frame"].sum()) / max(1, float(steps["time"].sum()))
    if not 0.1 < rate < 200:
        return None
    return round(rate) if abs(round(rate) / rate - 1) < 0.01 else round(rate, 2)


def in_metres(
    recordings: Sequence[Recording], layout: Layout, unit: str | None, rate: float | None, path: Path
) -> list[Recording]:
    """The recordings of one file, from its own unit and frames. None stands for what nothing states."""
    largest = max(recordings, key=lambda each: len(each.frame))
    usual_unit, usual_rate = ("ft", NGSIM_RATE) if layout.on_road else ("m", layout.rate * largest.step)
    scale, frames = METRES[unit or usual_unit], rate or usual_rate
    taken = f"in {unit or usual_unit} at {frames:g} frames a second"
    asked = {"the unit by data.unit (m or ft)": not unit, "the frame rate by data.frame_rate": not rate}
    width = _lane_width(largest) if layout.on_road and not unit else None
    fault = None
    if width is not None and not LANE_WIDTHS[0] <= scale * width <= LANE_WIDTHS[1]:
        fault = f"a lane is about {scale * width:.1f} m wide"
    elif not (rate and (unit or width)) and (speed := scale * frames * _top_speed(largest)):
        least, most = layout.top_speeds
        fault = None if least <= speed <= most else f"the fastest move at {speed:.1f} m/s, not at {least} to {most}"
    if fault:
        raise InputError(f"{path}: read {taken}, {fault}. State {' and '.join(filter(asked.get, asked))}.")
    if frames < layout.rate:
        raise InputError(f"{path}: its frame rate is {frames:g} a second, but {layout.name} need {layout.rate:g}.")
    if layout.on_road or unit or rate:
        log.info(f"{path}: read {taken}.")

    converted = []
    for recording in recordings:
        points = recording.points * [scale, scale, 1][: recording.points.shape[1]]
        # Whole millimetres, so that copies in feet and in metres give the same numbers.
        each = replace(recording, points=points.round(3) if layout.on_road else points)
        converted.append(_resampled(each, frames / layout.rate) if layout.on_road or rate else each)
    return converted


def _lane_width(recording: Recording) -> float | None:
    """From vehicles that drive abreast or, if few do, from the middles of the numbered lanes."""
    order = np.lexsort([recording.points[:, 1], recording.frame])
    across, along = np.abs(np.diff(recording.points[order, :2], axis=0)).T
    abreast = across[(np.diff(recording.frame[order]) == 0) & (along < across)]
    if len(abreast) >= 100:
        return float(np.quantile(abreast, 0.25))
    x, lane = recording.points[:, 0], recording.points[:, 2:].ravel()
    numbers = np.unique(lane)
    beside = numbers[np.isin(numbers + 1, numbers)]
    gaps = [abs(np.median(x[lane == number + 1]) - np.median(x[lane == number])) for number in beside[:20]]
    return float(np.median(gaps)) if gaps else None


def _top_speed(recording: Recording) -> float:
    """In units a frame, leaving out the fastest hundredth of the steps. It is 0 if there is no step."""
    steps = np.linalg.norm(np.diff(recording.points[:, :2], axis=0), axis=1) / recording.step
    steps = steps[recording.contiguous_steps()[1][:-1] > 0]
    return float(np.quantile(steps, 0.99)) if len(steps) else 0.0


def _resampled(recording: Recording, frames: float) -> Recording:
    """A position for every so many `frames`. One that falls between two nearby rows is interpolated."""
    clock = (recording.frame / frames).round(6)
    until_next = np.where(np.diff(recording.agent, append=np.nan) == 0, np.diff(clock, append=np.inf), np.inf)
    wait = np.ceil(clock) - clock
    rows = np.flatnonzero((wait == 0) | ((until_next < 1.001) & (wait < until_next - 1e-9)))
    points, following = recording.points[rows], recording.points.take(rows + 1, 0, mode="clip")
    points[:, :2] += (wait / until_next)[rows, None] * (following - points)[:, :2]
    return Recording(recording.scene, recording.agent[rows], np.ceil(clock[rows]).astype(np.int64), points, 1)
