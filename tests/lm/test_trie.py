import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import sidmill
from sidmill.errors import InputError


def test_a_tokenizer_without_the_tokens_is_refused(named):
    with pytest.raises(InputError, match=r"lacks 17 of the tokens .* such as <a_1>"):
        sidmill.Trie(named, SimpleNamespace(get_vocab=lambda: {"<a_0>": 0}))


@pytest.fixture
def tokenizer(named, run, tmp_path):
    from transformers import AutoTokenizer

    run("export", named, "--format", "hf-tokens", "--out", tmp_path / "tokens.json")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left", pad_token="<|endoftext|>")
    tokenizer.add_tokens(json.loads((tmp_path / "tokens.json").read_bytes()))
    return tokenizer


def test_a_language_model_generates_only_ids_that_exist(named, tokenizer):
    from transformers import AutoModelForCausalLM

    index = json.loads((named / "index.json").read_bytes())
    owners = {tuple(tokens): key for key, tokens in index.items()}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trie = sidmill.Trie(named, tokenizer)
    prompts = tokenizer(["Next:", "Bought " + "".join(index["007"])], return_tensors="pt", padding=True)
    for search in [{"num_beams": 8}, {"do_sample": True, "temperature": 50.0}]:  # more beams than first codes
        output = model.generate(
            **prompts, **search, num_return_sequences=8, prefix_allowed_tokens_fn=trie, max_new_tokens=trie.levels
        )
        made = [tuple(tokenizer.convert_ids_to_tokens(row[prompts["input_ids"].shape[1] :])) for row in output]
        assert set(made) <= owners.keys()
        assert len(set(made)) >= 8
        assert trie.keys(output) == [owners[tokens] for tokens in made]


def test_an_encoder_decoder_generates_one_real_id_after_another(named, tokenizer):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    size = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **size)).eval()
    trie = sidmill.Trie(sidmill.load(named), tokenizer)
    sampling = {"do_sample": True, "num_return_sequences": 20, "max_new_tokens": 6}
    output = model.generate(torch.tensor([[5, 6]]), prefix_allowed_tokens_fn=trie, **sampling)
    real = list(json.loads((named / "index.json").read_bytes()).values())
    assert all(tokenizer.convert_ids_to_tokens(each) in real for each in output[:, 1:].reshape(-1, 3))
    assert trie.keys(output[:, :-1]) == [None] * 20


def test_the_name_imports_neither_torch_nor_transformers():
    script = "import sys; from sidmill import Trie; sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", script], check=True)
