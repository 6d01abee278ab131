"""The trained network as a function of tracks in the user's own coordinates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from sidmill.errors import InputError
from sidmill.recipes.arrays import given, given_shape, refuse_others
from sidmill.recipes.trajectory.neighbours import neighbours
from sidmill.recipes.trajectory.network import Network
from sidmill.recipes.trajectory.tracks import MAX_LANE, Layout


def predict(network: Network, mirror: bool, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    layout = network.layout
    columns = 3 if layout.on_road and given_shape(inputs, "history")[-1:] == (3,) else 2
    count = len(given(inputs, "history", "targets", layout.history, columns, nan_allowed=columns == 3))
    refuse_others(inputs, "history", "neighbours")
    agents = np.array(inputs["history"], np.float64)[:, None]  # float32 cannot hold map coordinates
    if inputs.get("neighbours") is not None:
        given(inputs, "neighbours", count, "agents", layout.history, columns, nan_allowed=True)
        agents = np.concatenate([agents, np.asarray(inputs["neighbours"], np.float64)], 1)
    if np.isnan(agents[:, 0, :, :2]).any():
        raise InputError('"history" holds a position that is not a finite number. Only its lanes may be NaN.')
    lanes = np.nan_to_num(agents[..., 2:])
    if (lanes != lanes.round().clip(0, MAX_LANE)).any():
        raise InputError(f"A position's third number is its lane: a whole number from 0 to {MAX_LANE:,}, or NaN.")

    origin = agents[:, :1, -1:, :2].copy()
    agents[..., :2] -= origin
    path, futures, probabilities = network.predict(torch.from_numpy(_chosen(agents, layout)).float(), mirror)
    if not (path.isfinite().all() and futures.isfinite().all()):
        raise InputError("The steps in the input are too large to predict from. Give positions in metres.")
    several = {"futures": origin + futures.numpy(), "probabilities": probabilities.numpy()} if futures.numel() else {}
    return {"path": origin[:, 0] + path.numpy(), **several}


def _chosen(agents: np.ndarray, layout: Layout) -> np.ndarray:
    """Each target, and after it the neighbours that training would have chosen."""
    target, agent = np.nonzero(~np.isnan(agents[:, :, -1, :2]).any(2))
    present, own = agents[target, agent], np.flatnonzero(agent == 0)
    rows = np.column_stack([own, neighbours(target, present[:, -1], layout)[own]])
    return np.where((rows >= 0)[..., None, None], present[rows], np.nan)
