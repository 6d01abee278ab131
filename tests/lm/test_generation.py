"""Every sequence of `generate` is an item's ID, whatever settings the model came with."""

import pytest
import torch

import sidmill
from sidmill import lm

CHAT = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}
SUMMARY = {"num_beams": 4, "no_repeat_ngram_size": 1, "min_length": 56, "early_stopping": True, "length_penalty": 0.0}
SUMMARY |= {"exponential_decay_length_penalty": (1, 1.5), "encoder_no_repeat_ngram_size": 1}
CALLS = [
    {},
    {"num_beams": 60, "num_return_sequences": 60},  # more than there are items
    {"do_sample": True, "num_return_sequences": 20},
    {"do_sample": True, "num_beams": 30, "num_return_sequences": 30},
]


@pytest.fixture(scope="module")
def release(shop):
    return sidmill.load(shop)


def prompts(release, tokenizer):
    texts = ["History:" + "".join(release.tokens(key)) + "," for key in ("000", "001")]
    return tokenizer(texts, return_tensors="pt", return_token_type_ids=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("own", [CHAT, SUMMARY, CHAT | SUMMARY])
@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_each_sequence_is_a_real_id(release, tiny, family, own):
    tokenizer, model = tiny(family)
    lm.add_tokens(release, tokenizer, model)
    model.generation_config.update(**own, **({"forced_bos_token_id": 0} if family == "bart" else {}))
    inputs, before = prompts(release, tokenizer), model.generation_config.to_dict()
    trie, mask = sidmill.Trie(release, tokenizer), lm.Decoder(release, tokenizer, model).mask(inputs, [["002"], None])
    start = 2 if family == "bart" else inputs["input_ids"].shape[1]
    ids = {tuple(tokenizer.convert_tokens_to_ids(release.tokens(key))): key for key in release}
    torch.manual_seed(0)
    for call in CALLS:
        called = model.generate(**inputs, **call, prefix_allowed_tokens_fn=trie, max_new_tokens=trie.levels)
        masked = model.generate(**inputs, **call, logits_processor=[mask], max_new_tokens=mask.max_new_tokens)
        called_keys, masked_keys = (
            [ids[tuple(row)] for row in output[:, start : start + 4].tolist()] for output in (called, masked)
        )
        each = call.get("num_return_sequences", 1)
        assert trie.keys(called) == called_keys
        assert len(called_keys) == len(masked_keys) == 2 * each
        assert "002" not in masked_keys[:each]
    assert model.generation_config.to_dict() == before


def test_a_chat_models_beams_are_the_likeliest_items_and_its_prose_is_sampled_as_before(release, tiny):
    tokenizer, model = tiny("gpt2")
    lm.add_tokens(release, tokenizer, model)
    inputs, decoder = prompts(release, tokenizer), lm.Decoder(release, tokenizer, model)
    mask, beams = decoder.mask(inputs), {"num_beams": 20, "num_return_sequences": 20}
    model.generation_config.update(**CHAT, no_repeat_ngram_size=2)
    output = model.generate(
        **inputs, **beams, logits_processor=[mask], max_new_tokens=mask.max_new_tokens, return_dict_in_generate=True
    )
    assert mask.keys(output.sequences) == decoder.recommend(inputs["input_ids"].tolist(), 20)

    plain, prose = type(model).generate.__wrapped__, []
    for generate in (plain, type(model).generate):
        torch.manual_seed(0)
        prose.append(generate(model, **inputs, **beams, max_new_tokens=5))
    assert prose[0].equal(prose[1])


def test_a_ban_that_the_call_asks_for_never_leaves_an_id_unfinished(release, tiny):
    tokenizer, model = tiny("gpt2")
    lm.add_tokens(release, tokenizer, model)
    inputs = prompts(release, tokenizer)
    mask = lm.Decoder(release, tokenizer, model).mask(inputs, among=[["000"], ["002"]])
    output = model.generate(
        **inputs, no_repeat_ngram_size=4, logits_processor=[mask], max_new_tokens=mask.max_new_tokens
    )
    assert mask.keys(output) == [["000"], ["002"]]
