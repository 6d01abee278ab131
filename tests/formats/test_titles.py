"""A title stays text under real tokenizers."""

import json

import polars as pl
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from sidmill import lm

OTHERS = ["<a_1>", "<|im_start|>", "<｜end▁of▁sentence｜>", "[/INST]", "[gMASK]", "[control_8]", "__end__", "eng_Latn"]
MARKS = [*OTHERS, "<|endoftext|>", "</s>", "<extra_id_0>", "[SEP]"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_no_control_token_of_a_real_tokenizer_survives(name):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.add_special_tokens(OTHERS)
    control = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
    # T5 turns the last two into "</s>". A character that a vocabulary lacks is unknown, whatever stands around it.
    titles = [form.format(token) for token in control.values() for form in ("{}", "a{0}{0}b", "<{}>", "[{}]")]
    control = {number for number, token in control.items() if "unk" not in token.lower()}
    for title in [*titles, "＜/s＞", "<\x01/s>"]:
        assert not control & set(tokenizer.encode(lm.as_text(title), add_special_tokens=False).ids), title
    assert control <= {number for title in titles for number in tokenizer.encode(title, add_special_tokens=False).ids}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*MARKS, *"<>[]|_ aA"]), max_size=6).map("".join))
def test_only_spaces_are_added_and_no_token_is_left(title):
    text = lm.as_text(title)
    assert text.replace(" ", "") == title.replace(" ", "")
    assert not any(mark in text for mark in MARKS)


def test_ordinary_titles_are_unchanged():
    for title in ["I <3 NY", "under <5 kg, over >2 kg", "Pens [2 Pack] [Blu-ray]", "a | b", "snake_case", ""]:
        assert lm.as_text(title) == title


def test_the_exports_hold_titles_as_text(release_of, tmp_path):
    release = release_of([f"k{n}" for n in range(40)], ["Mug <a_1><|endoftext|> [SEP]"] * 40)
    expected = "Mug < a_1>< |endoftext|> [ SEP]"
    lm.export(release, "sft", tmp_path / "sft")
    lm.export(release, "lcrec", tmp_path / "Shop")
    examples = pl.read_parquet(tmp_path / "sft/train.parquet")
    assert set(examples.filter(task="title_to_id")["prompt"]) == {f"Title: {expected}\nID:"}
    assert set(examples.filter(task="id_to_title")["completion"]) == {f" {expected}"}
    assert {item["title"] for item in json.loads((tmp_path / "Shop/Shop.item.json").read_bytes()).values()} == {
        expected
    }
