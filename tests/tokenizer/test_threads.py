"""Work that is shared out among threads, whatever number of them the other tests run with."""

import threading

import numpy as np
import pytest
import torch

import sidmill
from sidmill import tiles
from sidmill.evaluate import quality
from sidmill.tiles import in_parallel
from sidmill.tokenizer import unique


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_parts_run_side_by_side_and_come_back_in_order(threads):
    threads(2)
    meeting = threading.Barrier(2, timeout=60)

    def work(part):
        meeting.wait()
        return part, torch.get_num_threads()

    assert list(in_parallel(work, range(6))) == [(part, 1) for part in range(6)]
    assert torch.get_num_threads() == 2


def test_codes_ids_and_scores_do_not_depend_on_the_threads(threads, clustered, monkeypatch):
    vectors = np.repeat(clustered(1000), 2, 0)
    model = {"kind": "rqkmeans", "codebook_sizes": [16] * 3}
    tokenizer = sidmill.fit(vectors, model=model, train={"epochs": 2}).tokenizer.to("cpu")
    monkeypatch.setattr(tiles, "TILE_FLOATS", 1)
    monkeypatch.setattr(quality, "STRETCH", 2048)
    monkeypatch.setattr(unique, "MATCH_FLOATS", 4096)
    found = []
    for count in (1, 3):
        threads(count)
        codes = tokenizer.encode(vectors)
        ids = unique.make_unique(tokenizer, vectors, np.arange(len(vectors)), codes)
        found.append((codes.tolist(), ids.tolist(), quality.score(np.tile(vectors, (3, 1)), np.tile(ids, (3, 1)))))
    assert found[0] == found[1]
