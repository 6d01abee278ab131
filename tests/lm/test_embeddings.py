import numpy as np
import polars as pl
import pytest
import torch
from torch.nn.functional import cosine_similarity

import sidmill
from sidmill import lm
from sidmill.errors import InputError

WORDS = ["red", "green", "blue", "grey"]  # item n has the word n % 4


def tables(model):
    return [layer.weight.detach().clone() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


@pytest.mark.parametrize(("family", "tied"), [("gpt2", True), ("llama", False), ("phi", False), ("bart", True)])
def test_a_token_starts_nearest_to_the_word_of_its_items_in_each_table(shop, tiny, family, tied):
    release, (tokenizer, model) = sidmill.load(shop), tiny(family)
    before = tables(model)
    assert len(lm.add_tokens(shop, tokenizer, model)) == 16 + 4 + 3 + 6
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied
    for old, new in zip(before, tables(model), strict=True):
        assert new[: len(old)].equal(old)
        assert len(new.unique(dim=0)) == len(tokenizer)
        assert new[len(old) :].norm(dim=1).mean().item() == pytest.approx(old.norm(dim=1).median().item(), rel=0.2)
        words = new[tokenizer.convert_tokens_to_ids(WORDS)]
        for n in range(4):
            token = new[tokenizer.convert_tokens_to_ids(release.tokens(f"00{n}")[1])]
            assert cosine_similarity(token, words - words.mean(0)).argmax() == n


def test_with_no_titles_tokens_are_alike_as_their_codes_vectors_are(tiny):
    angles = np.arange(240) % 8 * np.pi / 4
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]) + np.random.default_rng(0).normal(0, 0.01, (240, 2))
    release = sidmill.fit(vectors, model={"kind": "rqkmeans", "codebook_sizes": [8, 8, 8]}, train={"epochs": 1})
    tokenizer, model = tiny("gpt2")
    lm.add_tokens(release, tokenizer, model)
    rows = tables(model)[0][tokenizer.convert_tokens_to_ids([release.tokens(n)[0] for n in range(8)])]
    alike = cosine_similarity(rows[:, None], rows, 2).numpy()
    assert np.corrcoef(alike.ravel(), np.cos(angles[:8, None] - angles[:8]).ravel())[0, 1] > 0.8


def test_a_later_release_starts_only_what_is_new_and_keeps_what_was_learnt(shop, tiny, tmp_path):
    tokenizer, model = tiny("gpt2")
    lm.add_tokens(shop, tokenizer, model)
    model.get_input_embeddings().weight.data += 1
    model.save_pretrained(tmp_path)
    model, learnt = type(model).from_pretrained(tmp_path), tables(model)[0]
    assert lm.add_tokens(shop, tokenizer, model) == []

    markets = [f"new {n:02}" for n in range(15)]  # with the two that it has, one more than the level has codes for
    items = pl.DataFrame({"key": markets, "title": "red", "market": markets, "embedding": 10 * np.eye(8)[[0] * 15]})
    later = sidmill.add(shop, items)
    started = lm.add_tokens(later, tokenizer, model)
    assert [token for token in started if token[1] == "a"] == [f"<a_{code}>" for code in range(2, 64)]
    changed = (tables(model)[0][: len(learnt)] != learnt).any(1).nonzero().ravel()
    assert set(tokenizer.convert_ids_to_tokens(changed)) == set(started) - {f"<a_{code}>" for code in range(16, 64)}
    assert not {token for key in sidmill.load(shop) for token in later.tokens(key)} & set(started)
    assert lm.add_tokens(later, tokenizer, model) == []
    assert lm.Decoder(later, tokenizer, model).recommend(["red<a_16>"]) == [["new 14"]]


def test_spare_rows_are_used_and_a_head_that_only_the_weights_untie_stays_apart(shop, tiny):
    tokenizer, model = tiny("gpt2", spare=100)
    before = tables(model)[0]
    lm.add_tokens(shop, tokenizer, model)
    assert (tables(model)[0] != before).any(1).nonzero().ravel().tolist() == list(range(52, len(tokenizer)))

    tokenizer, model = tiny("t5", spare=3)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))  # as Flan-T5 is loaded
    before = tables(model)
    lm.add_tokens(shop, tokenizer, model)
    assert all(new[:52].equal(old[:52]) for old, new in zip(before, tables(model), strict=True))


def test_a_wrong_tokenizer_is_refused(shop, tiny):
    tokenizer, model = tiny("gpt2")
    lm.add_tokens(shop, tokenizer, model, "transformers")
    with pytest.raises(InputError, match="the tokenizer that was saved with the model"):
        lm.add_tokens(shop, tiny("gpt2")[0], model)
    with pytest.raises(InputError, match="init is 'mean'"):
        lm.add_tokens(shop, tokenizer, model, "mean")


def test_a_model_takes_any_release_of_its_lineage_and_no_other(shop, tiny, tmp_path, caplog):
    items, first = pl.read_parquet(shop.with_name("items.parquet")), sidmill.load(shop)
    second, branch = sidmill.add(first, retire=["000"]), sidmill.add(first, retire=["001"])
    fourth = sidmill.add(sidmill.add(second, retire=["002"]), retire=["003"])
    shuffled = items.with_columns(pl.col("embedding").shuffle(0))
    stranger = sidmill.fit(shuffled, model=first.manifest["params"]["model"], train={"epochs": 1})
    tokenizer, model = tiny("gpt2")
    lm.add_tokens(second, tokenizer, model)
    model.save_pretrained(tmp_path)
    model, inputs = type(model).from_pretrained(tmp_path), tokenizer(["red"], return_tensors="pt")
    for release in (first, branch, fourth):
        assert set(lm.Decoder(release, tokenizer, model).recommend(["red"], 48)[0]) == set(release.keys)
    for release in (stranger, sidmill.add(stranger, retire=["000"])):
        with pytest.raises(InputError, match="does not descend from"):
            lm.Decoder(release, tokenizer, model)
        with pytest.raises(InputError, match="does not descend from"):
            lm.add_tokens(release, tokenizer, model)
        with pytest.raises(InputError, match="does not descend from"):
            model.generate(**inputs, prefix_allowed_tokens_fn=sidmill.Trie(release, tokenizer), max_new_tokens=4)
        with pytest.raises(InputError, match="does not descend from"):
            lm.export(release, "sft", tmp_path / "update", since=second)
    with pytest.raises(InputError, match="Swap the two"):
        lm.export(first, "sft", tmp_path / "update", since=fourth)

    del model.config.sidmill["sample"]  # as sidmill 0.1.0 wrote the note
    assert len(lm.Decoder(fourth, tokenizer, model).recommend(["red"], 48)[0]) == 45
    assert "does not say" not in caplog.text
    with pytest.raises(InputError, match=f"add_tokens with release {second.name} first"):
        lm.Decoder(stranger, tokenizer, model)
