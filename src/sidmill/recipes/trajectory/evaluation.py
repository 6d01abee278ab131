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
from sidmill.recipes.trajectory.network import Forecast, constant_velocity, heading, to_own, to_world
from sidmill.recipes.trajectory.tracks import Layout
from sidmill.search.kmeans import count_codes, kmeans, means

TINY = 1e-8  # keeps the root's gradient finite where a prediction is exact
MARGIN = 0.08  # metres at the end of a future, for each nat of its surprise
FUTURES_METRICS = ("min_ade", "min_fde", "brier_min_fde")


def rms_loss(errors: Tensor, layout: Layout) -> Tensor:
    """√mean(wx Δx² + wy Δy²)."""
    return (_weighted_squares(errors, layout).mean() + TINY).sqrt()


def stepwise_loss(errors: Tensor, layout: Layout) -> Tensor:
    """The mean of each step's RMSE. Under one root, the last seconds' errors would drown those of the first."""
    return (errors.square().sum(2).mean(0) + TINY).sqrt().mean()


def distance_loss(errors: Tensor, layout: Layout) -> Tensor:
    """mean √(wx Δx² + wy Δy²), which for pedestrians is the ADE."""
    return (_weighted_squares(errors, layout) + TINY).sqrt().mean()


LOSSES = {"rms": rms_loss, "stepwise": stepwise_loss, "distance": distance_loss}


def _weighted_squares(errors: Tensor, layout: Layout) -> Tensor:
    return (errors.square() * errors.new_tensor(layout.weights)).sum(2)


def futures_losses(forecast: Forecast, future: Tensor) -> dict[str, Tensor]:
    """Only the best futures learn, so that they spread out. The probabilities learn which one ends nearest.

    An unlikely future must be nearer by a margin to count as the best. Otherwise several crowd onto the usual outcome
    and share its probability, and none of them is likely.
    """
    distances = ((forecast.futures - future[:, None]).square().sum(3) + TINY).sqrt()
    mean, final, surprise = distances.mean(2), distances[..., -1], -(forecast.probabilities + TINY).log()
    margin = MARGIN * surprise.detach()

    def of_best(values: Tensor, costs: Tensor) -> Tensor:
        return values.gather(1, costs.argmin(1, keepdim=True)).mean()

    spread = of_best(mean, mean + margin / 2) + of_best(final, final + margin) / 2
    return {"futures": spread, "probabilities": of_best(surprise, final)}


def futures_errors(forecast: Forecast, future: Tensor) -> Tensor:
    """(window, 3): the `FUTURES_METRICS`. Brier-minFDE adds (1 − the probability of the future that ends nearest)²."""
    distances = (forecast.futures - future[:, None]).norm(dim=3)
    final, nearest = distances[..., -1].min(1, keepdim=True)
    brier = final + (1 - forecast.probabilities.gather(1, nearest)) ** 2
    return torch.column_stack([distances.mean(2).amin(1), final, brier])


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


SPEED_BANDS = 4


def clustered(
    baseline: Baseline, history: Tensor, future: Tensor, count: int, layout: Layout
) -> Callable[[Tensor], Forecast]:
    """Futures that add to a baseline's path the k-means centres of its errors, for targets of a similar speed."""

    def speed(history: Tensor) -> Tensor:
        return (history[:, -1] - history[:, -2]).norm(dim=1)

    edges = speed(history).quantile(torch.arange(1, SPEED_BANDS) / SPEED_BANDS)
    errors = to_own(future - baseline(history), heading(history, layout)).flatten(1)
    band, fitted = torch.bucketize(speed(history), edges), []
    for index in range(SPEED_BANDS):
        own = errors[band == index] if (band == index).any() else errors
        codes = kmeans(own, count, 30)
        fitted.append((means(own, codes, count).view(count, -1, 2), count_codes(codes, count) / len(codes)))
    centres, shares = (torch.stack(each) for each in zip(*fitted, strict=True))

    def predict(history: Tensor) -> Forecast:
        path, band = baseline(history), torch.bucketize(speed(history), edges)
        return Forecast(path, path[:, None] + to_world(centres[band], heading(history, layout)), shares[band])

    return predict


EXAMPLES = 7
COLOURS = {"truth": "tab:green", "constant velocity": "tab:orange", "model": "tab:blue"}


def draw(histories: Tensor, future: Tensor, forecast: Forecast, layout: Layout) -> np.ndarray:
    """Each of the several futures is the darker, the likelier it is."""
    histories = histories[..., :2]
    steady = constant_velocity(histories[:, 0], layout.future)
    paths = dict(zip(COLOURS, (future, steady, forecast.path), strict=True))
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
        for path, probability in zip(
            forecast.futures[index].numpy(), forecast.probabilities[index].tolist(), strict=True
        ):
            panel.plot(*path.T, color=COLOURS["model"], linewidth=1, alpha=min(1, 0.05 + 3 * probability))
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
