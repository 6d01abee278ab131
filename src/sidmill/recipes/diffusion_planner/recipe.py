"""Decision Diffuser for ad bidding (Ajay et al., arXiv 2211.15657), with behaviour cloning trained beside it."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sidmill.engine import Headline, Progress, Watch
from sidmill.errors import InputError
from sidmill.recipes.arrays import given
from sidmill.recipes.built_in import BuiltIn, Predictor, Tensors, restored
from sidmill.recipes.diffusion_planner import evaluation
from sidmill.recipes.diffusion_planner.data import split
from sidmill.recipes.diffusion_planner.diffusion import mlp
from sidmill.recipes.diffusion_planner.episodes import STATE, Episodes, outcomes
from sidmill.recipes.diffusion_planner.market import SimulatedDays, play
from sidmill.recipes.diffusion_planner.params import FULL, STEPS, PlannerParams
from sidmill.recipes.diffusion_planner.planner import Planner, Windows
from sidmill.recipes.diffusion_planner.replay import ReplayedDays


class DiffusionPlanner(BuiltIn):
    Params = PlannerParams
    presets: ClassVar = {"small": {}, "full": FULL}

    def __init__(self, params: PlannerParams, prepared: Tensors) -> None:
        super().__init__(params, prepared)
        self.offline = "test.states" in prepared  # a bidding log has no market to play in
        held_out: Any = Episodes if self.offline else ReplayedDays if "test.auctions" in prepared else SimulatedDays
        self.log = Episodes.of(prepared, "train.")
        self.validation, self.test = held_out.of(prepared, "validation."), held_out.of(prepared, "test.")
        self.watch = {"best-error": Watch("action_error")} if self.offline else {"best-score": Watch("score", True)}
        self.planner = Planner(params.model, params.plan)
        self.planner.fit_scales(self.log)
        self.cloner = mlp(self.planner.context_size, 4 * params.model.width, 1)

    @classmethod
    def prepare(cls, params: PlannerParams) -> Tensors:
        train, validation, test = split(params.data)
        return train.named("train.") | validation.named("validation.") | test.named("test.")

    def data(self) -> Windows:
        return Windows(self.log, outcomes(self.log, self.log), self.planner)

    def step(self, batch: dict[str, Any], progress: Progress) -> dict[str, Tensor]:
        window, campaign = batch["window"], batch["campaign"]
        noise = self.planner.noise_loss(window, campaign, batch["wanted"])
        action = functional.mse_loss(self.planner.action(window), batch["action"])
        # The critic and the baseline have weights of their own, so they leave the other gradients as they are.
        cloned = self.cloner(self.planner.context(window, campaign))[:, 0].float()
        others = self.planner.critic.losses(batch["day"]) | {"cloning": functional.mse_loss(cloned, batch["action"])}
        return {"loss": sum(others.values(), (noise + action) / 2), "noise": noise, "action": action, **others}

    def evaluate(self, progress: Progress) -> dict[str, float]:
        held_out, cloner = self.validation, self._cloning
        if self.offline:
            bids = {"action_error": evaluation.planner_offline(self.planner, held_out, self.log)}
            bids["cloning_error"] = evaluation.bids_offline(held_out, cloner)
            return {name: evaluation.action_error(held_out, actions) for name, actions in bids.items()}
        played = evaluation.play_planner(self.planner, held_out)
        return {"score": evaluation.mean_score(played), "cloning_score": evaluation.mean_score(play(held_out, cloner))}

    def pictures(self, progress: Progress) -> dict[str, np.ndarray]:
        if self.offline:
            shown = self.validation[:3]
            bids = evaluation.planner_offline(self.planner, shown, self.log)
            return {"bidding": evaluation.offline_picture(shown, bids)}
        return {"bidding": evaluation.closed_loop_picture(self.planner, self._cloning, self.validation[:16])}

    def headline(self) -> Headline:
        if self.offline:
            return evaluation.offline(self.planner, self._cloning, self.log, self.test)
        return evaluation.closed_loop(self.planner, self._cloning, self.validation, self.test)

    def _cloning(self, *given: Tensor) -> Tensor:
        """The `Policy` of behaviour cloning."""
        context = self.planner.context(*self.planner.seen(*(each.to(self.device) for each in given)))
        return self.planner.multiplier(self.cloner(context)[:, 0]).cpu()

    def example(self) -> dict[str, np.ndarray]:
        first = self.log[:1]
        return {
            "states": first.states[:, : min(4, int(first.length))].numpy(),
            "budget": first.budget.numpy(),
            "target_cpa": first.target_cpa.numpy(),
            "requested_return": np.array([self.params.plan.requested_return], np.float32),
        }

    @classmethod
    def predictor(cls, params: PlannerParams, weights: Tensors) -> Predictor:
        planner = restored(Planner(params.model, params.plan), params, weights, "planner")

        @torch.no_grad()
        def predict(inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
            states = given(inputs, "states", "episodes", "steps", len(STATE))
            budget, target_cpa, requested = (
                given(inputs, name, len(states)) for name in ("budget", "target_cpa", "requested_return")
            )
            if states.shape[1] > STEPS:
                raise InputError(f'"states" has {states.shape[1]} steps, but a day has {STEPS}. Give today\'s alone.')
            if (budget <= 0).any() or (target_cpa <= 0).any():
                raise InputError('"budget" and "target_cpa" must be above 0. The budget is that of the whole day.')
            if ((requested < 0) | (requested > 1)).any():
                raise InputError('"requested_return" must be from 0 to 1: 0.9 asks to beat 90% of the logged episodes.')
            multiplier, plan = planner(states, budget, target_cpa, requested)
            return {"multiplier": multiplier.numpy(), "plan": plan.numpy()}

        return predict
