import json
import resource
import signal
from functools import partial

import pytest
import torch
from toy import Crash, Line, Noisy, StopAt, files, params

from sidmill.engine import train
from sidmill.engine.run import Busy
from sidmill.engine.stopping import Interrupted
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError, SidmillError

HARD = {"batch_size": 6, "accumulate": 2, "ema": {"decay": 0.9, "every": 2}, "schedule": "cosine", "log_every_steps": 2}
PARAMS = params({"every_steps": 3, "keep_best": 2}, **HARD)  # 5 steps an epoch


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(Noisy, PARAMS, tmp_path_factory.mktemp("unbroken"))


def crash(work, step, chosen=PARAMS):
    with pytest.raises(Crash):
        train(Noisy, chosen, work, trackers=[StopAt(step)])
    return sorted(work.glob("*/checkpoints/step-*"))


@pytest.mark.parametrize("step", [2, 4, 5, 6, 8, 10, 12, 15])
def test_a_crashed_run_resumes_to_the_same_bytes(step, unbroken, tmp_path):
    crash(tmp_path, step)
    resumed = train(Noisy, PARAMS, tmp_path)
    assert files(resumed.folder) == files(unbroken.folder)
    assert resumed.last.weights()["calls"].tolist() == [1, 3]  # initialised once, and each epoch started once


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "sgd", "momentum": 0.9}, {"optimizer": "adagrad"}, {"optimizer": "rmsprop"}, {"precision": "fp16"}],
)
def test_resume_is_exact_for_other_optimizers_and_the_loss_scale(options, tmp_path):
    chosen = params({"every_steps": 3}, **HARD, **options)
    crash(tmp_path / "a", 4, chosen)
    assert files(train(Noisy, chosen, tmp_path / "a").folder) == files(train(Noisy, chosen, tmp_path / "b").folder)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_is_exact_on_cuda(precision, tmp_path):
    chosen = params({"every_steps": 3}, {"device": "cuda"}, **HARD, precision=precision)
    crash(tmp_path / "a", 8, chosen)
    assert files(train(Noisy, chosen, tmp_path / "a").folder) == files(train(Noisy, chosen, tmp_path / "b").folder)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_then_stops(number, unbroken, tmp_path):
    before = signal.signal(number, signal.default_int_handler)  # a background job starts with SIGINT ignored
    try:
        with pytest.raises(Interrupted, match="saved at step 8 of 15"):
            train(Noisy, PARAMS, tmp_path, trackers=[StopAt(8, number)])
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert list(tmp_path.glob("*/checkpoints/step-*08"))
    assert files(train(Noisy, PARAMS, tmp_path).folder) == files(unbroken.folder)


def test_saves_by_the_clock_lose_no_step_and_leave_no_trace(unbroken, tmp_path):
    timed = params({"every_steps": 3, "keep_best": 2, "every_seconds": 1e-9}, **HARD)
    assert crash(tmp_path, 8, timed)[-1].name == "step-000000007"
    assert files(train(Noisy, timed, tmp_path).folder / "checkpoints") == files(unbroken.folder / "checkpoints")


@pytest.mark.parametrize("name", ["weights.safetensors", "progress.json", "checkpoint.json"])
@pytest.mark.parametrize("harm", [lambda b: b[: len(b) // 2], lambda b: b[:-60] + bytes([b[-60] ^ 1]) + b[-59:]])
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_used(name, harm, unbroken, tmp_path, caplog):
    *_, before, newest = crash(tmp_path, 14)
    (newest / name).write_bytes(harm((newest / name).read_bytes()))
    caplog.set_level("INFO", "sidmill")
    resumed = train(Noisy, PARAMS, tmp_path)
    assert f"{newest} is damaged" in caplog.text and f"at step {int(before.name[5:])} of" in caplog.text
    assert files(resumed.last.folder) == files(unbroken.last.folder)


def test_a_checkpoint_from_a_later_sidmill_is_refused_and_kept(tmp_path):
    index = crash(tmp_path, 4)[-1] / "checkpoint.json"
    index.write_text(json.dumps({**json.loads(index.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match="Upgrade sidmill"):
        train(Noisy, PARAMS, tmp_path)
    assert index.exists()


def test_a_write_that_runs_out_of_room_is_explained_and_loses_no_checkpoint(unbroken, tmp_path):
    saved = crash(tmp_path, 8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class NoRoom(Tracker):
        def start(self, run, history):
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))

        def finish(self, outcome):
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(SidmillError, match="Free some space and run the same command"):
        train(Noisy, PARAMS, tmp_path, trackers=[NoRoom()])
    assert sorted(tmp_path.glob("*/checkpoints/*")) == saved
    assert files(train(Noisy, PARAMS, tmp_path).folder) == files(unbroken.folder)


def test_a_second_run_on_one_folder_is_refused_and_the_first_goes_on(unbroken, tmp_path):
    class Rival(Tracker):
        def start(self, run, history):
            with pytest.raises(Busy, match="another process is training this run"):
                train(Noisy, PARAMS, tmp_path)

    assert files(train(Noisy, PARAMS, tmp_path, trackers=[Rival()]).folder) == files(unbroken.folder)


def test_only_what_decides_the_result_starts_a_new_run(tmp_path):
    def name(chosen, recipe=Line, **identity):
        return train(recipe, chosen, tmp_path, identity=identity).fingerprint

    usual = name(params())
    assert name(params({"every_steps": 2, "keep_newest": 5}, {"progress": False})) == usual
    others = {name(params(lr=0.01)), name(params(seed=1)), name(params(), data="new"), name(params(), Noisy)}
    assert len(others - {usual}) == 4


def test_a_finished_run_gives_its_result_without_being_built(tmp_path):
    first = train(Noisy, PARAMS, tmp_path)
    assert train(partial(Noisy, would_fail=True), PARAMS, tmp_path) == first


def test_patience_survives_a_resume(tmp_path):
    chosen = params({"every_steps": 1}, epochs=50, patience=3, lr=1e-30)
    with pytest.raises(Crash):
        train(Line, chosen, tmp_path, trackers=[StopAt(21)])
    assert train(Line, chosen, tmp_path).last.step == 28


def started_from(work, recipe=Noisy, **init):
    """The weights with which a run begins."""
    seen = {}

    class Spy(recipe):
        def start_epoch(self, progress):
            seen.update({name: tensor.clone() for name, tensor in self.state_dict().items()})

    train(Spy, params(steps=1, init=init), work)
    return seen


def test_a_run_can_start_from_chosen_weights_of_another(unbroken, tmp_path):
    source, older = unbroken.last.weights(), sorted((unbroken.folder / "checkpoints").iterdir())[0]
    torch.testing.assert_close(started_from(tmp_path, path=str(unbroken.folder)), source)
    by_step = started_from(tmp_path, path=str(unbroken.folder), step=int(older.name[5:]))
    assert not torch.equal(by_step["head.weight"], source["head.weight"])
    torch.testing.assert_close(by_step, started_from(tmp_path, path=str(older)))
    some = started_from(tmp_path, path=str(unbroken.last.weights_path), modules=["head", "late"], ignore=r"late\.b")
    assert {name for name in some if torch.equal(some[name], source[name])} == {
        "head.weight",
        "head.bias",
        "late.weight",
    }


def test_weights_that_do_not_fit_are_refused_unless_strict_is_off(unbroken, tmp_path):
    class Wider(Noisy):
        def __init__(self, params):
            super().__init__(params)
            self.late = torch.nn.Linear(8, 2)

    path = str(unbroken.folder)
    with pytest.raises(InputError, match=r'"late.weight" is \(2, 8\) in the recipe but \(1, 8\)'):
        started_from(tmp_path, Wider, path=path)
    loose = started_from(tmp_path, Wider, path=path, strict=False)
    assert torch.equal(loose["head.weight"], unbroken.last.weights()["head.weight"])
    with pytest.raises(InputError, match="no checkpoint at step 1\\. It has"):
        started_from(tmp_path, path=path, step=1)
