import numpy as np
import polars as pl
import pytest
import torch

from sidmill.catalog.log import Log
from sidmill.recommender import distillation
from sidmill.recommender.beam import hidden_states
from sidmill.recommender.distillation import DRAWS, TAUGHT, TEMPERATURE, draw
from sidmill.recommender.histories import CONTEXT, Histories, windows
from sidmill.recommender.items import Items
from sidmill.recommender.network import Network
from sidmill.recommender.recipe import PackedWindows
from sidmill.recommender.sources.contract import unit

LENGTHS = [2, 3, 7, CONTEXT + 1, 50]
ROWS = sum(LENGTHS)  # each row has an item of its own, so an item's true next one is one higher


def drawn(teacher):
    """The last item of each history in a batch, and its draws."""
    users = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    train = windows(Log.from_events(pl.DataFrame({"user": users, "item": np.arange(ROWS)})))
    data = PackedWindows(train, draw(teacher, train, seed=0))
    batch = data.batch(np.arange(len(data)), np.random.default_rng(0))
    return (batch[name][batch["targets"] >= 0].numpy() for name in ("items", "draws"))


def two_to_one(histories, k):
    last = histories.items[histories.stops - 1]
    scores = TEMPERATURE * np.array([np.log(2), 0, -np.inf])
    return np.stack([last + 1000, last + 2000, np.full_like(last, -1)], 1), np.tile(scores, (len(last), 1))


def test_each_history_gets_its_teachers_items_by_their_odds_and_its_true_one(monkeypatch):
    monkeypatch.setattr(distillation, "HISTORIES_AT_ONCE", 7)
    last, draws = drawn(two_to_one)
    expected = np.repeat([1, 1000, 2000], [DRAWS - TAUGHT, 2 * TAUGHT // 3, TAUGHT // 3])
    assert len(last) == ROWS - len(LENGTHS) and (np.sort(draws - last[:, None]) == expected).all()
    assert set(draws[:, 0] - last) == {1, 1000, 2000}  # any of them may be the path that is decoded


def test_a_history_that_the_teacher_cannot_answer_or_is_not_asked_keeps_its_true_item(monkeypatch):
    last, draws = drawn(lambda asked, k: (np.full((len(asked), k), -1), np.full((len(asked), k), -np.inf)))
    assert (draws == last[:, None] + 1).all()
    monkeypatch.setattr(distillation, "MOST_HISTORIES", 10)
    last, draws = drawn(two_to_one)
    assert (draws != last[:, None] + 1).any(1).sum() == 10


@torch.no_grad()
def test_over_all_first_draws_the_loss_is_the_mean_of_each_draws_own():
    rng = np.random.default_rng(0)
    network = Network(rng.integers(0, 3, (40, 3)), (3, 3, 3), 64, 1).eval()
    hidden = hidden_states(network, Histories.from_lengths(np.array([4, 9]), np.array([2])))
    draws, history = torch.from_numpy(rng.integers(0, 40, 12)), torch.zeros(12, dtype=torch.int64)
    together = network.losses(hidden, history, torch.stack([draws.roll(first) for first in range(12)]))
    alone = network.losses(hidden, history, draws[:, None])
    assert together.mean(1) == pytest.approx(alone.mean(1), rel=1e-5)
    assert together[0].std() < 1e-5 < alone[0].std()


def test_with_ids_alone_content_is_alike_by_the_share_of_tokens_and_prefixes():
    codes = np.indices((12, 12, 12)).reshape(3, -1).T
    content = unit(Items.from_codes(codes).content).reshape(12, 12, 12, -1)
    cosines = [(content * np.roll(content, 1, axis)).sum(-1).mean() for axis in range(3)]
    assert cosines == pytest.approx([2 / 5, 3 / 5, 4 / 5], abs=0.05)  # of three tokens and two prefixes
