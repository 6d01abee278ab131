import numpy as np
import pytest
import torch

from sidmill.ids import without_gaps
from sidmill.recommender import beam
from sidmill.recommender.histories import CONTEXT, Histories
from sidmill.recommender.network import Network, dropout


def network_of(codes):
    torch.manual_seed(0)
    return Network(*without_gaps(np.asarray(codes)), width=64, layers=2).eval()


def histories_of(lists):
    lengths = np.array([len(each) for each in lists])
    return Histories(np.concatenate([*lists, [0]]), lengths.cumsum() - lengths, lengths.cumsum())


def drawn(sizes, items=60):
    """Codes that collide and leave gaps, and histories both shorter and longer than the context."""
    rng = np.random.default_rng(0)
    codes = 3 * rng.integers(0, sizes, (items, len(sizes)))
    return codes, [rng.integers(0, items, length) for length in (1, 2, 3, 7, CONTEXT, 45)]


@torch.no_grad()
def prefix_scores(network, codes, history):
    """The log-probability of every prefix, from scoring each item of the catalog after this history alone."""
    hidden, items = beam.hidden_states(network, histories_of([history])), torch.arange(len(codes))
    sums = -network.losses(hidden, torch.zeros_like(items), items[:, None]).cumsum(0).numpy()
    return {tuple(row[: depth + 1]): sums[depth, item] for item, row in enumerate(codes) for depth in range(len(row))}


def searched(network, codes, lists, width, filter_seen):
    ranked = beam.search(network, histories_of(lists), width, filter_seen)
    return [[tuple(codes[item]) for item in row if item >= 0] for row in network.trie.first_items(ranked)]


@pytest.mark.parametrize("sizes", [(20,), (5, 4), (3, 4, 5), (1, 6, 1, 2, 3)])
@pytest.mark.parametrize("filter_seen", [False, True])
def test_a_wide_beam_ranks_as_brute_force_does(sizes, filter_seen):
    codes, lists = drawn(sizes)
    network = network_of(codes)
    for history, found in zip(lists, searched(network, codes, lists, len(codes), filter_seen), strict=True):
        allowed = {tuple(row) for item, row in enumerate(codes) if not (filter_seen and item in history)}
        assert found == sorted(allowed, key=prefix_scores(network, codes, history).get, reverse=True)


@pytest.mark.parametrize("filter_seen", [False, True])
def test_a_narrow_beam_keeps_the_best_prefixes_that_lead_to_an_allowed_item(filter_seen, monkeypatch):
    monkeypatch.setattr(beam, "SCORES_AT_ONCE", 100)  # several parts
    codes, lists = drawn((6, 5, 4))
    network = network_of(codes)
    for history, found in zip(lists, searched(network, codes, lists, 4, filter_seen), strict=True):
        allowed = [tuple(row) for item, row in enumerate(codes) if not (filter_seen and item in history)]
        scores, kept = prefix_scores(network, codes, history), [()]
        for length in (1, 2, 3):
            grown = {row[:length] for row in allowed if row[: length - 1] in kept}
            kept = sorted(grown, key=scores.get, reverse=True)[:4]
        assert found == kept


def test_the_ids_that_exist_share_all_the_probability():
    codes, lists = drawn((3, 4, 5))
    scores = prefix_scores(network_of(codes), codes, lists[3])
    assert sum(np.exp(score) for prefix, score in scores.items() if len(prefix) == 3) == pytest.approx(1, abs=1e-5)


def test_codes_that_no_item_has_get_no_probability():
    codes, lists = drawn((3, 4, 5))
    scores = prefix_scores(Network(codes, (16, 16, 16), width=64, layers=1).eval(), codes, lists[3])
    assert sum(np.exp(score) for prefix, score in scores.items() if len(prefix) == 3) == pytest.approx(1, abs=1e-5)


def test_a_narrow_beam_finds_the_few_items_that_are_allowed():
    codes = np.indices((8, 4, 4)).reshape(3, -1).T
    allowed, histories = np.isin(np.arange(len(codes)), [5, 70, 71, 127]), histories_of([[1], [70, 71]])
    network = network_of(codes)
    leaves = beam.generate(network, histories, 4, histories.pairs(len(codes)), allowed).leaves
    found = network.trie.first_items(leaves.numpy())
    assert np.sort(found).tolist() == [[5, 70, 71, 127], [-1, -1, 5, 127]]


def test_a_user_who_has_seen_everything_gets_nothing():
    codes = np.array([[0, 0], [0, 1], [1, 0]])
    assert searched(network_of(codes), codes, [[0, 1, 2]], 10, True) == [[]]


def test_items_are_seen_through_their_ids_alone():
    codes, lists = drawn((3, 4, 5))
    order = np.random.default_rng(1).permutation(len(codes))
    larger = np.concatenate([codes[order], codes])  # renumbered, and each item has a twin
    twins = [np.argsort(order)[history] for history in lists]
    expected = searched(network_of(codes), codes, lists, 10, False)
    assert searched(network_of(larger), larger, twins, 10, False) == expected

    def weights(codes):
        return sum(tensor.numel() for tensor in network_of(codes).state_dict().values())

    assert weights(np.indices((9, 9, 9)).reshape(3, -1).T) == weights(np.arange(9).repeat(3).reshape(9, 3))


@torch.no_grad()
def test_a_slot_reads_neither_later_items_nor_another_history_in_its_row():
    network = network_of(np.arange(2 * CONTEXT)[:, None])
    positions = torch.cat([torch.arange(8), torch.arange(CONTEXT - 8)])[None]
    items = torch.arange(CONTEXT)[None]
    changed = items + CONTEXT
    changed[0, 8:12] = items[0, 8:12]
    before, after = network.encode(items, positions), network.encode(changed, positions)
    assert torch.isclose(before.vectors, after.vectors).all(1).nonzero().flatten().tolist() == [8, 9, 10, 11]
    assert after.recent[10].tolist() == [10, 9, 8] + [-1] * (CONTEXT - 3)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(50_000, 8), 0.25)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([0.25] * 8, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.005)


def test_the_search_uses_no_take_for_which_mps_has_no_kernel():
    codes, lists = drawn((3, 4, 5))
    with torch.profiler.profile() as profile:
        searched(network_of(codes), codes, lists, 4, True)
    assert {"aten::take", "aten::linear"} & {event.name for event in profile.events()} == {"aten::linear"}
