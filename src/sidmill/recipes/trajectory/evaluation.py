"""Losses, metrics, baselines and the picture.

Errors are (window, future, 2), in metres. A baseline takes the target's history (window, time, 2) and gives its path.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from sidmill.recipes.pictures import figure, pixels
from sidmill.recipes.trajectory.network import constant_velocity, heading, to_own, to_world
from sidmill.recipes.trajectory.tracks import Layout

TINY = 1e-8  # keeps the root's gradient finite where a prediction is exact


def rms_loss(errors: Tensor, layout: Layout) -> Tensor:
    """√mean(wx Δx² + wy Δy²)."""
    return (_weighted_squares(errors, layout).mean() + TINY).sqrt()


def distance_loss(errors: Tensor, layout: Layout) -> Tensor:
    """mean √(wx Δx² + wy Δy²), which for pedestrians is the ADE."""
    return (_weighted_squares(errors, layout) + TINY).sqrt().mean()


def _weighted_squares(errors: Tensor, layout: Layout) -> Tensor:
    return (errors.square() * errors.new_tensor(layout.weights)).sum(2)


def metrics(errors: Tensor, layout: Layout) -> dict[str, float]:
    distances = errors.norm(dim=2)
    figures = {"ade": distances.mean().item(), "fde": distances[:, -1].mean().item()}
    if layout.on_road:
        rate = round(layout.rate)
        each_second = distances[:, rate - 1 :: rate].square().mean(0).sqrt()
        figures |= {f"rmse_{second}s": value for second, value in enumerate(each_second.tolist(), 1)}
    return figures


Baseline = Callable[[Tensor], Tensor]

SPANS = (1, 2, 3, 4, 5, 7)
DAMPINGS = (1.0, 0.995, 0.99, 0.98, 0.96, 0.92)
RIDGE = 1e-6


def tuned_velocity(history: Tensor, future: Tensor, layout: Layout) -> Baseline:
    """Constant velocity with the smoothing and damping that do best on these windows."""
    choices = [
        partial(constant_velocity, steps=layout.future, span=span, damping=damping)
        for span, damping in product(SPANS, DAMPINGS)
    ]
    return min(choices, key=lambda choice: metrics(choice(history) - future, layout)[layout.metric])


def linear(history: Tensor, future: Tensor, layout: Layout) -> Baseline:
    """Least squares from the history to the future, both in the target's own frame."""

    def own(points: Tensor, history: Tensor) -> Tensor:
        return to_own(points - history[:, -1:], heading(history, layout)).flatten(1).double()

    seen = own(history, history)
    ridge = RIDGE * len(seen) * torch.eye(seen.shape[1])
    weights = torch.linalg.solve(seen.T @ seen + ridge, seen.T @ own(future, history))

    def predict(history: Tensor) -> Tensor:
        path = (own(history, history) @ weights).float().unflatten(1, (-1, 2))
        return history[:, -1:] + to_world(path, heading(history, layout))

    return predict


EXAMPLES = 7
COLOURS = {"truth": "tab:green", "constant velocity": "tab:orange", "model": "tab:blue"}


def draw(histories: Tensor, future: Tensor, predicted: Tensor, layout: Layout) -> np.ndarray:
    steady = constant_velocity(histories[:, 0], layout.future)
    paths = dict(zip(COLOURS, (future, steady, predicted), strict=True))
    errors = {name: (path - future).norm(dim=2) for name, path in paths.items()}
    drawn = figure(12, 6)
    drawn.set_layout_engine("none")
    *panels, curve = drawn.subplots(2, 4, gridspec_kw={"left": 0.02, "right": 0.98, "top": 0.94, "bottom": 0.09}).flat

    # The examples run from easy to hard for constant velocity. The choice does not depend on the model's error.
    order = errors["constant velocity"].mean(1).argsort(stable=True)
    for panel, share in zip(panels, np.linspace(0.3, 0.95, EXAMPLES), strict=True):
        index = order[int(share * len(order))]
        target, *others = histories[index].numpy()
        for other in others:
            panel.plot(*other.T, color="0.75", marker="o", markersize=4, markevery=[-1])
        panel.plot(*target.T, color="black", marker="o", markersize=4, markevery=[-1])
        for name, path in paths.items():
            points = np.vstack([target[-1:], path[index].numpy()])
            panel.plot(*points.T, color=COLOURS[name], linewidth=2, marker="x", markersize=8, markevery=[-1])
        if not layout.on_road:
            panel.set_aspect("equal", adjustable="datalim")
        missed = [f"{errors[name][index].mean():.2f} m" for name in ("model", "constant velocity")]
        panel.set_title("model {}, constant velocity {}".format(*missed), fontsize=9)
        panel.set(xticks=[], yticks=[])

    seconds = np.arange(1, layout.future + 1) / layout.rate
    for name, error in errors.items():
        curve.plot(seconds, error.mean(0).numpy(), color=COLOURS[name], label=name)
    curve.set_title("mean error on validation, m", fontsize=9)
    curve.set_xlabel("seconds ahead")
    curve.legend(loc="upper left")
    return pixels(drawn)
