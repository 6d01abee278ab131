"""On CUDA, steps are queued with no wait for the device. Here the CPU and the meta device take that path too."""

import pytest
import torch
from toy import Line, Noisy, X, Y, params

from sidmill.engine import Progress, loop, train
from sidmill.engine.data import MicroBatch
from sidmill.engine.state import State
from sidmill.engine.update import Diverged, build_optimizer, update

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_it_trains_and_logs_as_waiting_does(optimizer, tmp_path, monkeypatch):
    chosen = params(optimizer=optimizer, momentum=0, clip=0.5, log_every_steps=4, checkpoint={"every_steps": 5})
    waited = train(Noisy, chosen, tmp_path / "waited")
    monkeypatch.setattr(loop, "can_defer_sync", lambda *_: True)
    ahead = train(Noisy, chosen, tmp_path / "ahead")
    assert [each.step for each in ahead.history] == [each.step for each in waited.history]
    for one, other in zip(ahead.history, waited.history, strict=True):
        if "train/loss" in one.metrics:
            assert one.metrics == pytest.approx(other.metrics, rel=1e-3)
    torch.testing.assert_close(ahead.last.weights()["head.weight"], waited.last.weights()["head.weight"])


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("fault", "named"), [("loss", 'loss "mse" is nan'), ("gradient", 'gradient of "bias"')])
def test_a_fault_that_is_read_late_names_its_step_and_reaches_no_weight(device, fault, named, tmp_path, monkeypatch):
    slopes = []

    class Failing(Line):
        def step(self, batch, progress):
            slopes.append(self.slope.tolist())
            mse = super().step(batch, progress)["mse"]
            if progress.step == 2:
                mse = mse * torch.nan if fault == "loss" else mse + (self.bias - self.bias.detach()).sqrt()
            return {"mse": mse}

    monkeypatch.setattr(loop, "can_defer_sync", lambda *_: True)
    with pytest.raises(Diverged, match=f"step 3 .*{named}"):
        train(Failing, params(runtime={"device": device}, checkpoint={"every_steps": 6}), tmp_path)
    assert slopes[1] != slopes[2] == slopes[3] == slopes[5]
    assert not list(tmp_path.glob("*/checkpoints/step-*"))


def test_an_update_reads_nothing_from_the_device():
    """Tensors on the meta device hold no values. It has no fused kernels, so the optimizer is left out."""
    meta, chosen = torch.device("meta"), params(optimizer="sgd", momentum=0.9, clip=1.0)
    recipe = Line(chosen).to(meta)
    optimizer = build_optimizer(recipe, chosen.train, meta)
    optimizer.step = lambda: None
    state = State(recipe, optimizer, torch.amp.GradScaler("cpu", enabled=False), None)
    parts, found_inf = [MicroBatch(50, 50, {"x": X, "y": Y})], torch.zeros((), device=meta)
    losses = update(state, parts, Progress(0, 0, 1, 1), chosen.train, 1.0, meta, found_inf)
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        losses()
