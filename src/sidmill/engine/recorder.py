"""What a run leaves behind as it goes: history, status lines, pictures and checkpoints. Only rank 0 writes."""

import logging
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from sidmill.engine import checkpoint, ranks
from sidmill.engine.checkpoint import Checkpoint
from sidmill.engine.data import Plan
from sidmill.engine.run import Record, Run
from sidmill.engine.state import State
from sidmill.engine.tracker import Tracker
from sidmill.engine.update import ReadLosses
from sidmill.errors import InputError
from sidmill.progress import Pace
from sidmill.storage import atomic

log = logging.getLogger("sidmill")

SPEED = "train/examples_per_second"
_BAR = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
_MAX_UNREAD = 100  # steps whose losses may still be on the device


class Recorder:
    def __init__(
        self, run: Run, state: State, plan: Plan, checkpoints: list[Checkpoint], trackers: Sequence[Tracker]
    ) -> None:
        self.run, self.state, self.plan, self.checkpoints, self.trackers = run, state, plan, checkpoints, trackers
        self.is_rank_zero = ranks.rank() == 0
        self.saved_step, self.saved_at = state.step, time.monotonic()
        self.unread: list[ReadLosses | None] = []  # one for each step; None if it had no batches
        self.examples, self.timed_from = 0, time.perf_counter()  # since the last record of losses
        shown = self.is_rank_zero and run.params.runtime.progress and sys.stderr.isatty()
        self.bar = tqdm(
            desc="Training",
            total=plan.steps,
            initial=state.step,
            bar_format=_BAR,
            dynamic_ncols=True,
            leave=False,
            disable=not shown,
        )
        self.pace, self.has_bar = Pace(plan.steps, state.step), shown
        self.latest = {name: value for record in state.history for name, value in record.metrics.items()}

    @property
    def epoch(self) -> int:
        """The epoch of the step just finished."""
        return (self.state.step - 1) // self.plan.steps_per_epoch

    def count_step(self, read_losses: ReadLosses | None, examples: int) -> None:
        """Note the step just finished. Its losses are read later, before anything is recorded or saved."""
        self.unread.append(read_losses)
        self.examples += examples
        self.bar.update()
        if len(self.unread) >= _MAX_UNREAD:
            self._read_losses()

    def _read_losses(self) -> None:
        for step, read_losses in enumerate(self.unread, self.state.step - len(self.unread)):
            if read_losses is None:
                continue
            position = step % self.plan.steps_per_epoch
            length = min(self.plan.steps_per_epoch, self.plan.steps - (step - position))
            tenth = max(1, length // 10)
            spans = {"record": True, "first": position < tenth, "last": position >= length - tenth}
            for span in filter(spans.get, spans):
                sums = self.state.loss_sums.setdefault(span, {})
                for name, value in read_losses().items():
                    total, count = sums.get(name, (0.0, 0))
                    sums[name] = [total + value, count + 1]
        self.unread.clear()

    def record_losses(self, rate: float) -> None:
        self._read_losses()  # which waits for the device, so the time below is that of finished work
        speed = {SPEED: self.examples / (time.perf_counter() - self.timed_from)} if self.examples else {}
        if means := self._pop_means("record"):
            rates = {"lr": self.run.params.train.lr * rate} if self.state.optimizer else {}
            self.record("train", means | rates, speed)

    def record(self, prefix: str, values: Mapping[str, float], timings: Mapping[str, float] = {}) -> None:
        """`timings` differ between reruns, so they go to the trackers alone and are kept out of the history."""
        if values:
            record = Record(self.state.step, self.epoch, {f"{prefix}/{name}": value for name, value in values.items()})
            self.state.history.append(record)
            self.latest |= record.metrics
            for tracker in self.trackers:
                tracker.log(replace(record, metrics={**record.metrics, **timings}))

    def log_status(self, metrics: Mapping[str, float], ends_epoch: bool, final: bool) -> None:
        """The bar, or else a few short lines. DEBUG has each loss over the epoch's first tenth → its last tenth."""
        self.examples, self.timed_from = 0, time.perf_counter()  # any evaluation is over, and is left out
        first, last = (self._pop_means("first"), self._pop_means("last")) if ends_epoch else ({}, {})
        if not self.is_rank_zero:
            return
        epoch, step, steps = f"Epoch {self.epoch + 1}/{self.plan.epochs}", self.state.step, self.plan.steps
        losses = ", ".join(f"{name} {first[name]:.4g} → {last[name]:.4g}" for name in first if name in last)
        evaluation = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        if losses or evaluation:
            log.debug(f"{epoch}, step {step}: {losses}; evaluation: {evaluation or 'none'}")
        self.bar.set_description_str(epoch, refresh=False)
        self.bar.set_postfix_str(self._main_figures(), refresh=False)
        if final or (not self.has_bar and self.pace.line_is_due(step)):
            left = "" if final else f", {self.pace.left(step)}"
            with tqdm.external_write_mode(sys.stderr):
                log.info(f"{epoch}, step {step}/{steps}{left}: {self._main_figures() or 'no batches'}")

    def _main_figures(self) -> str:
        """Two at most: the watched metrics, and the training loss if there is room.

        A recipe that ranks only its later evaluations watches "ranked_NAME", and reports NAME from the start.
        """
        watched = [f"eval/{watch.metric.removeprefix('ranked_')}" for watch in self.state.recipe.watch.values()]
        names = [name for name in dict.fromkeys([*watched, "train/loss"]) if name in self.latest][:2]
        return ", ".join(f"{name} {self.latest[name]:.3g}" for name in names)

    def _pop_means(self, span: str) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.state.loss_sums.pop(span, {}).items()}

    def picture(self, name: str, image: np.ndarray | torch.Tensor) -> None:
        from PIL import Image

        pixels = torch.as_tensor(np.ascontiguousarray(image) if isinstance(image, np.ndarray) else image).cpu()
        if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not re.fullmatch(r"[\w-]+(/[\w-]+)*", name):
            raise InputError(
                f'Picture "{name}" has shape {tuple(pixels.shape)}. Give (height, width) or (height, width, 3), '
                'under a name of letters, digits, "_", "-" and "/".'
            )
        if pixels.dtype != torch.uint8:
            pixels = pixels.float().nan_to_num().clamp(0, 1).mul(255).round().byte()
        path = self.run.picture(name, self.state.step)
        with atomic(path) as draft:
            Image.fromarray(pixels.numpy()).save(draft, format="PNG")
        for tracker in self.trackers:
            tracker.picture(name, self.state.step, path)

    def save_is_overdue(self) -> bool:
        seconds = self.run.params.checkpoint.every_seconds
        return self.is_rank_zero and seconds is not None and time.monotonic() - self.saved_at >= seconds

    def save(self, metrics: Mapping[str, float], **marks: bool) -> None:
        """`marks` are flags of `Checkpoint`."""
        self._read_losses()
        if not self.is_rank_zero or self.state.step == self.saved_step:
            return
        began = time.perf_counter()
        fields = {"step": self.state.step, "epoch": self.epoch, "metrics": metrics, **marks}
        saved = checkpoint.write(self.run.checkpoints, self.state.files(), **fields)
        self.checkpoints = self.run.apply_retention([*self.checkpoints, saved], self.state.recipe.watch)
        for tracker in self.trackers:
            tracker.commit()
        self.saved_step, self.saved_at = self.state.step, time.monotonic()
        self.timed_from += time.perf_counter() - began
