import logging
import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from toy import Line, Noisy, X, Y, files, params

from sidmill.engine import Recipe, Rows, Watch, train
from sidmill.engine.checkpoint import WEIGHTS, read_tensors
from sidmill.engine.data import Plan
from sidmill.engine.update import rate_factor
from sidmill.errors import InputError


def by_hand(batches, make_optimizer, epochs=3, clip=None, each_step=lambda model: None):
    """`Line`, trained by a plain torch loop."""
    model = Line(None)
    optimizer = make_optimizer(model)
    for rows in batches * epochs:
        optimizer.zero_grad()
        model.errors(X[rows], Y[rows]).mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        each_step(model)
    return model.state_dict()


def in_order(size):
    return [slice(start, start + size) for start in range(0, len(X), size)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def curve(result, name):
    return {record.step: record.metrics[name] for record in result.history if name in record.metrics}


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad", "RMSprop"])
def test_each_optimizer_matches_a_plain_loop(name, tmp_path):
    result = train(Line, params(optimizer=name.lower(), shuffle=False, weight_decay=0.1, clip=1), tmp_path)
    expected = by_hand(
        in_order(8), lambda m: getattr(torch.optim, name)(m.parameters(), 0.05, weight_decay=0.1), clip=1
    )
    torch.testing.assert_close(result.last.weights(), dict(expected))


def test_accumulation_equals_a_larger_batch_even_on_a_short_last_window(tmp_path):
    result = train(Line, params(optimizer="sgd", shuffle=False, batch_size=7, accumulate=3), tmp_path)  # ends 7 + 1
    torch.testing.assert_close(result.last.weights(), dict(by_hand(in_order(21), sgd)))


def test_empty_batches_are_skipped_and_carry_no_weight(tmp_path):
    class Gaps(Rows):
        def batch(self, indices, rng):
            return None if indices[0] in (10, 20, 30) else super().batch(indices, rng)

    class Gappy(Line):
        def data(self):
            return Gaps(x=X, y=Y)

    result = train(Gappy, params(optimizer="sgd", shuffle=False, batch_size=10, accumulate=2), tmp_path)
    torch.testing.assert_close(result.last.weights(), dict(by_hand([slice(0, 10), slice(40, 50)], sgd)))


def test_a_recipe_may_run_backward_itself(tmp_path):
    class Halves(Line):
        def step(self, batch, progress):
            total = 0
            for _ in range(2):
                half = self.errors(batch["x"], batch["y"]).mean() / 2
                progress.backward(half)
                total += half.detach()
            return {"loss": total}

    result = train(Halves, params(optimizer="sgd", shuffle=False, batch_size=7, accumulate=3), tmp_path)
    torch.testing.assert_close(result.last.weights(), dict(by_hand(in_order(21), sgd)))


def test_a_module_can_have_its_own_rate(tmp_path):
    result = train(Line, params(optimizer="sgd", shuffle=False, module_lr={"bias": 0.001}), tmp_path)
    expected = by_hand(
        in_order(8), lambda m: torch.optim.SGD([{"params": [m.slope]}, {"params": [m.bias], "lr": 0.001}], 0.05)
    )
    torch.testing.assert_close(result.last.weights(), dict(expected))
    with pytest.raises(InputError, match=r'no trainable "bia"\. It has slope, bias'):
        train(Line, params(module_lr={"bia": 0.1}), tmp_path)


def test_ema_is_evaluated_and_saved_apart_from_the_live_weights(tmp_path):
    slopes = []
    live = by_hand(in_order(8), sgd, each_step=lambda model: slopes.append(model.slope.detach().clone()))
    average = slopes[3]  # a plain copy up to step 4
    for step in range(6, 22, 2):
        average = 0.9 * average + 0.1 * slopes[step - 1]
    ema = {"decay": 0.9, "start": 5, "every": 2}
    last = train(Line, params(optimizer="sgd", shuffle=False, ema=ema), tmp_path).last
    weights = last.weights()
    torch.testing.assert_close(weights["slope"], average)
    torch.testing.assert_close(read_tensors(last.folder / WEIGHTS), dict(live))
    assert last.metrics["loss"] == pytest.approx(float((X @ average + weights["bias"] - Y)[:49].square().mean()))


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"schedule": "linear"}, lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0, 20)),
        ({"schedule": "cosine"}, lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 20)),
        ({"schedule": "milestones", "milestones": [1, 3]}, lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [5, 15])),
        ({"warmup_epochs": 2}, lambda o: torch.optim.lr_scheduler.LinearLR(o, 0.1, 1, 9)),
    ],
)
def test_schedules_match_torchs(options, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, expected = reference(optimizer), []
    for _ in range(20):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    plan = Plan(items_per_epoch=5, steps_per_epoch=5, steps=20, epochs=4)
    assert [rate_factor(step, params(**options).train, plan) for step in range(20)] == pytest.approx(expected)
    held = [rate_factor(step, params(**options, schedule_every=4).train, plan) for step in range(20)]
    assert held == pytest.approx(np.repeat(expected[::4], 4))


def test_training_and_evaluation_can_be_counted_in_steps(tmp_path):
    result = train(Line, params(steps=10, eval_every_steps=4, schedule="linear", log_every_steps=3), tmp_path)
    assert list(curve(result, "eval/loss")) == [4, 8, 10]
    assert curve(result, "train/lr") == pytest.approx({s: 0.05 * (1 - (s - 1) / 10) for s in (3, 4, 6, 7, 8, 9, 10)})


def test_each_epoch_sees_each_item_once_or_a_fresh_sample(tmp_path):
    seen = []

    class Counting(Recipe):
        def data(self):
            return Rows(number=np.arange(50))

        def start_epoch(self, progress):
            seen.append([])

        def step(self, batch, progress):
            seen[-1] += batch["number"].tolist()
            return {"loss": torch.zeros(())}

    train(Counting, params(epochs=2), tmp_path)
    train(Counting, params(epochs=2, items_per_epoch=20), tmp_path)
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(50)) and seen[0] != seen[1]
    assert len(set(seen[2])) == len(seen[3]) == 20 and set(seen[2]) != set(seen[3])


def test_a_recipe_with_no_parameters_trains_its_buffers(tmp_path):
    class Total(Recipe):
        def __init__(self, params):
            super().__init__(params)
            self.register_buffer("total", torch.zeros(4))

        def data(self):
            return Rows(x=X)

        def step(self, batch, progress):
            self.total += batch["x"].sum(0)
            return {"size": self.total.norm()}

    torch.testing.assert_close(train(Total, params(ema={}), tmp_path).last.weights()["total"], 3 * X.sum(0))


def scripted(*losses):
    class Scripted(Line):
        def evaluate(self, progress):
            return {"loss": losses[progress.epoch]}

    return Scripted


def test_early_stopping_ignores_nan_and_a_tie_goes_to_the_later_step(tmp_path):
    recipe = scripted(math.nan, math.nan, math.nan, 3, 1, 2, math.nan, 1, 0)
    result = train(recipe, params(epochs=9, patience=2), tmp_path)
    assert result.stopped_early and result.last.epoch == 7
    assert result.best["best-loss"].epoch == 7


def test_the_best_outlives_newer_checkpoints(tmp_path):
    result = train(scripted(3, 1, 2, 5, 4, 6), params({"every_epochs": 1, "keep_best": 2}, epochs=6), tmp_path)
    assert result.best["best-loss"].step == 14
    assert sorted(int(path.name[5:]) for path in (result.folder / "checkpoints").iterdir()) == [14, 21, 35, 42]


def test_a_metric_that_is_never_finite_gives_no_best(tmp_path, caplog):
    assert train(scripted(math.nan), params(epochs=1), tmp_path).best == {}
    assert 'There is no "best-loss"' in caplog.text


@pytest.mark.parametrize(
    ("poison", "message"),
    [(lambda bias: bias * math.nan, 'loss "extra" is nan'), (lambda bias: (bias * 0).sqrt(), 'gradient of "bias"')],
)
def test_a_non_finite_value_stops_before_it_harms_the_weights(poison, message, tmp_path):
    made = []

    class Poisoned(Line):
        def step(self, batch, progress):
            made[:] = [self]
            return {
                **super().step(batch, progress),
                "extra": poison(self.bias) if progress.step == 9 else self.bias * 0,
            }

    with pytest.raises(InputError, match=rf"step 10 \(epoch 2\).*{message}.*Lower train\.lr"):
        train(Poisoned, params(), tmp_path)
    assert all(parameter.isfinite().all() for parameter in made[0].parameters())


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_learns_the_line(precision, dtype, tmp_path):
    class Half(Line):
        def step(self, batch, progress):
            guess = batch["x"] @ self.slope[:, None]
            assert guess.dtype == dtype
            return {"loss": (guess[:, 0].float() + self.bias - batch["y"]).square().mean()}

    result = train(Half, params(precision=precision, optimizer="sgd", epochs=12), tmp_path)
    torch.testing.assert_close(result.last.weights()["slope"], torch.tensor([1, -2, 0.5, 3]), atol=0.05, rtol=0)


def test_evaluation_and_loaders_do_not_change_the_training(tmp_path):
    usual = train(Noisy, params(), tmp_path / "a")
    other = train(Noisy, params(runtime={"loader_workers": 2}, eval_every_steps=2), tmp_path / "b")
    assert usual.last.weights_path.read_bytes() == other.last.weights_path.read_bytes()
    assert usual.last.weights_path.read_bytes() != train(Noisy, params(seed=1), tmp_path).last.weights_path.read_bytes()


def test_reruns_are_byte_identical_and_leave_the_callers_generators_alone(tmp_path):
    first = train(Noisy, params(), tmp_path / "a")
    random.seed(5), torch.manual_seed(5)
    second = train(Noisy, params(), tmp_path / "b")
    assert files(first.folder) == files(second.folder)
    assert random.random() == random.Random(5).random()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5))


def test_the_summary_compares_the_first_and_last_tenth_of_an_epoch(tmp_path, caplog):
    class Counter(Line):
        def step(self, batch, progress):
            return {"loss": torch.tensor(float(progress.step))}

    caplog.set_level(logging.DEBUG, "sidmill")
    train(Counter, params(epochs=2, batch_size=1), tmp_path)
    assert "Epoch 2/2, step 100: loss 52 → 97;" in caplog.text


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_ten_short_lines_elsewhere(tmp_path, caplog, capsys, monkeypatch, terminal):
    monkeypatch.setattr("sidmill.progress.SECONDS_BETWEEN_LINES", (0, math.inf))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    caplog.set_level(logging.INFO, "sidmill")
    last = train(Line, params(epochs=30), tmp_path).history[-2:]
    figures = f"eval/loss {last[1].metrics['eval/loss']:.3g}, train/loss {last[0].metrics['train/loss']:.3g}"
    assert (len(caplog.messages), caplog.messages[-1]) == (
        1 if terminal else 10,
        f"Epoch 30/30, step 210/210: {figures}",
    )
    assert all(" left: " in message for message in caplog.messages[:-1])
    assert (f"left, {figures}" in capsys.readouterr().err) == terminal


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self, batch, progress: self.bias}, "must return named losses"),
        ({"step": lambda self, batch, progress: {"loss": self.slope}}, "must be a scalar"),
        ({"evaluate": lambda self, progress: {"loss": self.slope}}, "must return named numbers"),
        ({"pictures": lambda self, progress: {"a": torch.zeros(3, 8, 8)}}, r"has shape \(3, 8, 8\)"),
        ({"data": lambda self: Rows(x=X[:0])}, "has no items"),
        ({"watch": [Watch("loss")]}, "must be a dict"),
    ],
)
def test_a_broken_contract_is_explained(members, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(type("Broken", (Line,), members), params(), tmp_path)


def test_params_and_prune_do_not_import_torch():
    code = "import sys; from sidmill.engine import RunParams, Watch, prune; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_agrees_with_the_cpu(tmp_path):
    cpu, cuda = (train(Line, params(runtime={"device": device}), tmp_path / device) for device in ("cpu", "cuda"))
    torch.testing.assert_close(cpu.last.weights(), cuda.last.weights(), atol=1e-4, rtol=1e-4)
