import pytest
from toy import Line, Noisy, files, params

from sidmill.engine import train
from sidmill.errors import InputError

STEADY = {"batch_size": 12, "warmup_steps": 3, "ema": {"decay": 0.9}, "schedule": "milestones", "milestones": [3, 15]}


def weights(result):
    return {name: each.weights_path.read_bytes() for name, each in {**result.best, "last": result.last}.items()}


@pytest.mark.parametrize("every", [{}, {"eval_every_epochs": 3}, {"eval_every_steps": 7}])
def test_ten_epochs_and_ten_more_give_the_bytes_of_twenty(every, tmp_path):
    ten = train(Noisy, params(epochs=10, **STEADY, **every), tmp_path / "runs")
    before = files(ten.folder)
    more = train(Noisy, params(epochs=20, continue_from=str(tmp_path), **STEADY, **every), tmp_path / "runs")
    twenty = train(Noisy, params(epochs=20, **STEADY, **every), tmp_path / "other")
    assert files(more.last.folder) == files(twenty.last.folder)  # with the optimizer, the average and the history
    assert weights(more) == weights(twenty)
    assert files(ten.folder) == before


class Scripted(Line):
    """Best at step 2, but for step 7, which only a run that ends there evaluates."""

    def start_epoch(self, progress):
        STARTED.append(progress.epoch)

    def evaluate(self, progress):
        return {"loss": {2: 1.0, 7: 0.0}.get(progress.step, 2.0)}


STARTED = []


def test_only_the_new_steps_are_taken_and_the_old_end_does_not_displace_the_best(tmp_path):
    often = {"checkpoint": {"every_steps": 1}, "batch_size": 50, "eval_every_steps": 2}
    assert train(Scripted, params(steps=7, **often), tmp_path).best["best-loss"].step == 7
    STARTED.clear()
    for steps in (9, 10):  # the second takes the longer of the two runs
        longer = train(Scripted, params(steps=steps, continue_from=str(tmp_path), **often), tmp_path)
        assert longer.best["best-loss"].step == 2
    assert STARTED == [7, 8, 9]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 4}, "reached step 28, in epoch 4"),
        ({"batch_size": 4}, "differs in train.batch_size"),
        ({"identity": {"data": 2}}, "differs in its data"),
        ({"continue_from": "nowhere"}, "nowhere holds no finished run"),
    ],
)
def test_a_run_that_cannot_be_continued_is_refused(changes, message, tmp_path):
    train(Line, params(epochs=4), tmp_path, identity={"data": 1, "code": 1})
    values = {"epochs": 6, "continue_from": str(tmp_path)} | changes
    identity = values.pop("identity", {"data": 1, "code": 2})
    with pytest.raises(InputError, match=message):
        train(Line, params(**values), tmp_path, identity=identity)


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(tmp_path):
    short = {"batch_size": 50, "epochs": 6}
    assert train(Scripted, params(patience=2, **short), tmp_path).last.step == 4
    with pytest.raises(InputError, match="ran out of patience"):
        train(Scripted, params(patience=2, continue_from=str(tmp_path), **short), tmp_path)
    assert train(Scripted, params(patience=3, continue_from=str(tmp_path), **short), tmp_path).last.step == 5
