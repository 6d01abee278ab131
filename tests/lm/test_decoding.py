"""Expected keys come from scoring every item of the catalog with the model, one whole ID at a time."""

from functools import cache

import numpy as np
import polars as pl
import pytest
import torch

import sidmill
from sidmill import lm
from sidmill.errors import InputError

PROMPTS = ["red thing , 1 2 3 :", "blue", "History : green ,"]
FAMILIES = ["gpt2", "llama", "t5", "bart"]


@pytest.fixture(scope="module")
def release(shop):
    return sidmill.load(shop)


@pytest.fixture(scope="module")
def ready(release, tiny):
    @cache
    def ready(family):
        tokenizer, model = tiny(family)
        lm.add_tokens(release, tokenizer, model)
        return tokenizer, model, lm.Decoder(release, tokenizer, model)

    return ready


@torch.no_grad()
def ranked(release, tokenizer, model, prompt, opening=(), renormalize=False):
    ids = torch.tensor([tokenizer.convert_tokens_to_ids(release.tokens(key)) for key in release])
    read = torch.tensor(tokenizer(prompt)["input_ids"]).expand(len(ids), -1)
    if model.config.is_encoder_decoder:
        start = torch.tensor([model.config.decoder_start_token_id, *opening]).expand(len(ids), -1)
        logits = model(read, decoder_input_ids=torch.cat([start, ids], 1)).logits
    else:
        logits = model(torch.cat([read, ids], 1)).logits
    logits = logits[:, -ids.shape[1] - 1 : -1]
    for row, level in np.ndindex(ids.shape) if renormalize else ():
        siblings = ids[(ids[:, :level] == ids[row, :level]).all(1), level]
        logits[row, level, ~torch.isin(torch.arange(logits.shape[2]), siblings)] = -torch.inf
    totals = logits.log_softmax(2).gather(2, ids[..., None]).sum((1, 2))
    return [release.keys[row] for row in totals.argsort(descending=True)]


def generate(model, inputs, mask, count, **search):
    search = search or {"num_beams": count}
    return model.generate(
        **inputs, **search, num_return_sequences=count, logits_processor=[mask], max_new_tokens=mask.max_new_tokens
    )


def test_the_mask_uses_nothing_that_mps_or_deterministic_mode_lacks(ready):
    tokenizer, model, decoder = ready("gpt2")
    inputs = tokenizer(PROMPTS[:1], return_tensors="pt")
    with torch.profiler.profile() as profile:
        scores = decoder.mask(inputs)(inputs["input_ids"], torch.zeros(1, model.config.vocab_size))
    assert 0 < scores.isfinite().sum() < scores.numel()
    assert not {"aten::take", "aten::put_"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_search_the_mask_and_the_callback_find_the_same_keys(release, ready, family):
    tokenizer, model, decoder = ready(family)
    inputs, trie = tokenizer(PROMPTS, return_tensors="pt", padding=True), sidmill.Trie(release, tokenizer)
    search = {"num_beams": 5, "num_return_sequences": 5, "max_new_tokens": 4, "forced_eos_token_id": None}
    expected = np.reshape(trie.keys(model.generate(**inputs, **search, prefix_allowed_tokens_fn=trie)), (3, 5)).tolist()
    mask = decoder.mask(inputs)
    assert mask.keys(generate(model, inputs, mask, 5)) == expected  # BART forces its end token here
    assert decoder.recommend(PROMPTS, 5, batch_size=2) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_with_beams_to_spare_each_prompt_gets_all_its_items_once_and_in_order(release, ready, family):
    tokenizer, model, decoder = ready(family)
    exclude, among = [release.keys[5:], ["gone"], ["001"]], [None, None, ["001", "002", "007", "gone"]]
    best = [ranked(release, tokenizer, model, prompt) for prompt in PROMPTS]
    expected = [[key for key in best[0] if key < "005"], best[1], [key for key in best[2] if key in ("002", "007")]]
    assert decoder.recommend(PROMPTS, 50, exclude, among) == expected
    assert decoder.recommend(PROMPTS, 2, exclude, among, beams=50) == [keys[:2] for keys in expected]
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    mask = decoder.mask(inputs, exclude, among)
    assert mask.keys(generate(model, inputs, mask, 50)) == expected


def test_renormalized_scores_are_shares_among_the_tokens_that_may_follow(release, ready):
    tokenizer, model, decoder = ready("gpt2")
    expected = ranked(release, tokenizer, model, "blue", renormalize=True)
    assert decoder.recommend(["blue"], 48, renormalize=True) == [expected] != decoder.recommend(["blue"], 48)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_prompt_that_ends_inside_an_id_gets_the_items_of_that_branch(release, ready, family):
    tokenizer, model, decoder = ready(family)
    starts = [release.tokens("000")[:length] for length in (1, 3, 0, 2)] + [["<a_9>"]]
    best = ranked(release, tokenizer, model, "blue")
    expected = [[key for key in best if release.tokens(key)[: len(start)] == start] for start in starts]
    prompts = ["blue" + "".join(start) for start in starts]
    assert decoder.recommend(prompts, 48) == expected
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    if family == "t5":
        begun = torch.tensor([tokenizer.convert_tokens_to_ids(starts[0])])
        inputs, expected = {**tokenizer(["blue"], return_tensors="pt"), "decoder_input_ids": begun}, expected[:1]
    mask = decoder.mask(inputs)
    assert mask.keys(generate(model, inputs, mask, 48)) == expected


def test_sampling_gives_one_real_id_and_the_end_even_after_a_whole_id(release, ready):
    tokenizer, model, decoder = ready("gpt2")
    inputs = tokenizer(["".join(release.tokens("003"))] * 2, return_tensors="pt")
    mask = decoder.mask(inputs, exclude=[["003"], release.keys])
    output = generate(model, inputs, mask, 40, do_sample=True, temperature=50.0)
    made = [release.key(tokenizer.convert_ids_to_tokens(row[4:8])) for row in output[:40]]
    assert "003" not in made
    assert len(set(made)) > 10
    assert (output[:40, 8] == tokenizer.eos_token_id).all()
    assert mask.keys(output) == [list(dict.fromkeys(made)), []]


@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_barts_forced_first_token_comes_before_the_id(release, tiny):
    tokenizer, model = tiny("bart")
    lm.add_tokens(release, tokenizer, model)
    model.generation_config.update(forced_bos_token_id=0, min_length=56)
    decoder, inputs = lm.Decoder(release, tokenizer, model), tokenizer(["blue"], return_tensors="pt")
    expected, mask = [ranked(release, tokenizer, model, "blue", opening=[0])], decoder.mask(inputs)
    assert mask.keys(generate(model, inputs, mask, 48)) == decoder.recommend(["blue"], 48) == expected
    with pytest.raises(InputError, match="max_new_tokens=6"):
        model.generate(**inputs, logits_processor=[mask], max_new_tokens=5)


def test_a_decoder_may_be_held_to_some_items_and_leaves_a_training_model_so(release, ready):
    tokenizer, model, _ = ready("gpt2")
    expected = [key for key in ranked(release, tokenizer, model, "blue") if key >= "040"]
    decoder = lm.Decoder(release, tokenizer, model.train(), among=release.keys[40:])
    assert decoder.recommend([tokenizer("blue")["input_ids"]], 10) == [expected]
    assert model.training
    model.eval()


def test_a_model_whose_settings_renormalize_is_searched_so(release, ready, monkeypatch):
    tokenizer, model, decoder = ready("gpt2")
    monkeypatch.setattr(model.generation_config, "renormalize_logits", True)
    assert decoder.recommend(["blue"], 48) == [ranked(release, tokenizer, model, "blue", renormalize=True)]


def test_a_table_of_one_column_stands_for_its_keys(release, ready):
    decoder, table = ready("gpt2")[2], pl.DataFrame({"key": release.keys[2:]})
    for each in (table, table.to_pandas(), table.to_arrow()):
        assert sorted(decoder.recommend(["blue"], exclude=[each])[0]) == ["000", "001"]


def test_mistakes_in_a_call_are_named(release, ready, tiny):
    tokenizer, model, decoder = ready("gpt2")
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    for call, message in [
        (lambda: decoder.recommend("blue"), "prompts must be a list"),
        (lambda: decoder.recommend([""]), "is empty"),
        (lambda: decoder.recommend(["red " * 1023]), "room for 1,024"),
        (lambda: decoder.recommend(["blue"], 0), "k is 0"),
        (lambda: decoder.recommend(["blue"], True), "k is True"),
        (lambda: decoder.recommend(["blue"], exclude=[pl.DataFrame({"a": [1], "b": [2]})]), "table of 2 columns"),
        (lambda: decoder.recommend(["blue"], exclude=["001"]), "Each entry of exclude must be a list"),
        (lambda: decoder.recommend(["blue"], among=[[1.0]]), "not a float"),
        (lambda: decoder.mask(inputs, exclude=[[]]), "each of 3 prompts"),
        (lambda: decoder.mask(inputs["input_ids"]), "what the tokenizer returned"),
        (lambda: decoder.mask(tokenizer(PROMPTS, padding=True, padding_side="right")), "padded on the right"),
        (lambda: decoder.mask(inputs).keys(inputs["input_ids"][:2]), "other prompts"),
        (lambda: decoder.mask(inputs).keys(inputs["input_ids"].flip(0)), "other prompts"),
        (lambda: lm.Decoder(release, tokenizer, model, among=["gone"]), "none of its keys"),
        (lambda: lm.Decoder(release, tokenizer, tiny("gpt2")[1]), "no embeddings"),
        (lambda: lm.Decoder(release, *tiny("gpt2")), "The tokenizer lacks"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
