import json
import random
import shutil
import signal
import string
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding, Transformer
from transformers import BertTokenizer, LlamaConfig, LlamaModel

from sidmill.catalog.rules import CURRENT, FIRST
from sidmill.embed import encoder, minilm
from sidmill.embed import texts as embedding
from sidmill.embed.static import TokenVectors
from sidmill.embed.texts import embed, encoder_revision
from sidmill.params.data import EncoderParams
from sidmill.storage import fingerprint
from sidmill.tables import matrices

DRAW = random.Random(0)
TEXTS = ["", *(" ".join(DRAW.choices(string.ascii_lowercase, k=DRAW.randrange(4, 24))) for _ in range(99))]


@pytest.fixture(scope="module")
def folder(small_encoder):
    return small_encoder


@pytest.fixture
def params(folder):
    return EncoderParams(name=str(folder))


@pytest.fixture
def encoded(monkeypatch):
    """Every text that reaches the model."""
    seen, encode = [], encoder.Encoder.encode

    def watched(self, texts, *rest):
        seen.extend(texts)
        return encode(self, texts, *rest)

    monkeypatch.setattr(encoder.Encoder, "encode", watched)
    return seen


def test_float32_vectors_are_those_of_sentence_transformers(folder):
    reference = SentenceTransformer(str(folder), device="cpu")
    reference.max_seq_length = 16
    found = embed(TEXTS, EncoderParams(name=str(folder), max_tokens=16, precision="float32"))
    np.testing.assert_allclose(found, reference.encode_document(TEXTS, normalize_embeddings=True), atol=1e-5)


@pytest.mark.parametrize(("bfloat16", "rules", "prompt"), [(False, CURRENT, None), (True, FIRST, "passage: ")])
def test_the_default_encoder_in_plain_torch_gives_the_same_bytes(monkeypatch, bfloat16, rules, prompt):
    name, revision = minilm.MODEL
    if not isinstance(try_to_load_from_cache(name, "modules.json", revision=revision), str):
        pytest.skip("the default encoder is not downloaded")
    texts = ["", " Amélie\t(2001) ", "千と千尋 [SEP] İ\x00ß 🙂", "x" * 200, "A long, long tale. " * 9]
    params = EncoderParams(max_tokens=24, prompt=prompt)
    monkeypatch.setattr(encoder, "fast_at_bfloat16", lambda _: bfloat16)
    monkeypatch.setattr(encoder, "CPU_BATCH_TOKENS", 24)
    own = encoder.Encoder(params, name, revision, "cpu", rules)
    monkeypatch.setattr(minilm, "MODEL", None)
    library = encoder.Encoder(params, name, revision, "cpu", rules)
    assert (type(own.model), type(library.model)) == (minilm.MiniLM, SentenceTransformer)
    np.testing.assert_array_equal(own.encode(texts, int), library.encode(texts, int))
    for text in texts[1:3]:  # a lone query gets rounded weights
        assert own.encode([text], int, query=True)[0] @ library.encode([text], int, query=True)[0] > 0.998


@pytest.fixture(scope="module")
def prompted(folder, tmp_path_factory):
    """A model with rotary positions, a prompt for documents and another by default, and a `truncate_dim`."""
    bare, saved = tmp_path_factory.mktemp("bare"), tmp_path_factory.mktemp("prompted")
    BertTokenizer.from_pretrained(folder, model_input_names=["input_ids", "attention_mask"]).save_pretrained(bare)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    LlamaModel(LlamaConfig(vocab_size=31, **sizes)).save_pretrained(bare)
    modules = [Transformer(str(bare)), Pooling(32)]
    prompts = {"document": "d ", "query": "q "}
    SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="query", truncate_dim=12).save(
        str(saved), create_model_card=False
    )
    return str(saved)


def test_the_document_prompt_and_truncation_apply_but_not_to_the_first_releases(prompted, tmp_path):
    reference = SentenceTransformer(prompted, device="cpu")
    for params, rules, expected in [
        ({}, CURRENT, reference.encode_document(TEXTS, normalize_embeddings=True)),
        ({"prompt": "p "}, CURRENT, reference.encode_document(TEXTS, prompt="p ", normalize_embeddings=True)),
        ({}, FIRST, reference.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)),
    ]:
        found = embed(TEXTS, EncoderParams(name=prompted, precision="float32", **params), tmp_path, rules=rules)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("own_prompts", "params", "prompt"),
    [
        (True, {}, "q "),
        (True, {"prompt": "p "}, "q "),
        (True, {"query_prompt": "r "}, "r "),
        (False, {}, ""),
        (False, {"prompt": "passage: "}, "query: "),
        (False, {"prompt": "clustering: "}, "clustering: "),
    ],
)
def test_a_query_is_embedded_with_the_query_prompt(own_prompts, params, prompt, prompted, folder, tmp_path):
    name = prompted if own_prompts else str(folder)
    params = EncoderParams(name=name, precision="float32", **params)
    embed(["a b"], params, tmp_path)  # the cache must not answer a query with the item's vector
    expected = SentenceTransformer(name, device="cpu").encode_query(["a b"], prompt=prompt, normalize_embeddings=True)
    np.testing.assert_allclose(embed(["a b"], params, tmp_path, query=True), expected, atol=1e-5)


def test_bfloat16_leaves_rotary_frequencies_unrounded(prompted, monkeypatch):
    monkeypatch.setattr(encoder, "fast_at_bfloat16", lambda device: True)
    model = encoder.Encoder(EncoderParams(name=prompted), prompted, None, "cpu").model
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert {each.dtype for name, each in model.named_buffers() if "inv_freq" in name} == {torch.float32}


def test_a_static_encoder_gives_its_own_vectors(folder, tmp_path):
    model = SentenceTransformer(modules=[StaticEmbedding(BertTokenizer.from_pretrained(folder), embedding_dim=8)])
    model.save(str(tmp_path), create_model_card=False)
    found = embed(TEXTS, EncoderParams(name=str(tmp_path)))
    np.testing.assert_allclose(found, model.encode(TEXTS, normalize_embeddings=True), atol=1e-5)


def test_static_vectors_are_sums_of_the_models_tokens_each_computed_once(params, tmp_path, monkeypatch):
    static = params.model_copy(update={"static": True, "precision": "float32"})
    embed(["a"], static)
    seen, outputs = [], TokenVectors._outputs
    monkeypatch.setattr(TokenVectors, "_outputs", lambda self, tokens: seen.extend(tokens) or outputs(self, tokens))
    whole = embed(TEXTS, params.model_copy(update={"precision": "float32"}), tmp_path)
    assert not np.allclose(embed(TEXTS, static, tmp_path), whole, atol=0.01)  # they share no cache
    a, b, c, ab, ba = embed(["a", "b", "c", "a b", "b a"], static)
    assert len(seen) == len(set(seen)) == 25
    np.testing.assert_allclose(ab, ba, atol=1e-6)
    assert np.linalg.lstsq(np.c_[a, b], ab)[1] < 1e-9 < np.linalg.lstsq(np.c_[a, c], ab)[1]

    model = SentenceTransformer(params.name, device="cpu")
    outputs = [each.mean(0).numpy() for each in model.encode_document(["a", "b"], output_value="token_embeddings")]
    assert np.linalg.lstsq(np.c_[a, b], outputs[0] - outputs[1])[1] < 1e-9  # the centre cancels


def test_a_gpus_batches_hold_little_filler(params, monkeypatch):
    monkeypatch.setattr(encoder, "CPU_BATCH_TOKENS", encoder.GPU_BATCH_TOKENS)
    model, draw = encoder.Encoder(params, params.name, None, "cpu"), np.random.default_rng(0)
    texts = ["a " * count for count in draw.lognormal(2.8, 0.4, 9_000).astype(int)]  # as many and long as the demo's
    batches = [(len(rows), *features["input_ids"].shape) for rows, features in model._batches(texts, None, {})]
    assert sum(size * count for _, size, count in batches) < 1.6 * sum(real * count for real, _, count in batches)


@pytest.mark.parametrize("settings", [{}, {"precision": "float32"}, {"static": True}])
def test_a_vector_does_not_depend_on_the_other_texts(settings, folder):
    params = EncoderParams(name=str(folder), **settings)
    whole = embed(TEXTS, params)
    for size in (1, 7, 150):
        encoder.load.cache_clear()
        rows = random.Random(size).choices(range(len(TEXTS)), k=size)
        assert embed([TEXTS[row] for row in rows], params).tobytes() == whole[rows].tobytes()


def test_only_new_texts_are_embedded_and_each_once(params, tmp_path, encoded):
    first = embed(TEXTS[:60], params, tmp_path)
    second = embed(pl.Series(TEXTS * 2), params, tmp_path)
    assert sorted(encoded) == sorted(TEXTS)
    assert np.array_equal(second[:60], first)
    assert np.array_equal(second[100:], second[:100])


def test_another_token_limit_does_not_share_the_cache(params, tmp_path, encoded):
    embed(TEXTS, params, tmp_path)
    embed(TEXTS, params.model_copy(update={"max_tokens": 8}), tmp_path)
    assert len(encoded) == 2 * len(TEXTS)


@pytest.mark.parametrize(
    ("rules", "prompt", "ending"), [(FIRST, None, []), (FIRST, "p ", [1, "p "]), (CURRENT, None, [2, None])]
)
def test_a_cache_has_the_name_that_earlier_versions_gave_it(rules, prompt, ending, params, tmp_path):
    embed(["a"], params.model_copy(update={"prompt": prompt}), tmp_path, rules=rules)
    assert [each.name for each in tmp_path.iterdir()] == [fingerprint([encoder_revision(params), 128, "auto", *ending])]


def script(folder, cache, body):
    start = (
        "import os, sys; from pathlib import Path; from sidmill.embed import cache, texts as embed\n"
        "from sidmill.params import data as params\n"
        f"run = lambda: embed.embed({TEXTS!r}, params.EncoderParams(name={str(folder)!r}), Path({str(cache)!r}))\n"
    )
    return start + body


def test_a_full_cache_needs_no_torch(params, folder, tmp_path):
    embed(TEXTS, params, tmp_path)
    code = script(folder, tmp_path, "print(run().shape, 'torch' in sys.modules)")
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(100, 32) False\n"


def test_a_killed_run_resumes_to_the_same_bytes(params, folder, tmp_path, encoded, run_python):
    kill_before_the_third_shard_is_in_place = """
embed.SHARD_TEXTS, replace, shards = 16, Path.replace, []
def replace_or_die(draft, target):
    shards.append(target)
    return os.kill(os.getpid(), 9) if len(shards) == 3 else replace(draft, target)
Path.replace = replace_or_die
run()
"""
    assert run_python(script(folder, tmp_path, kill_before_the_third_shard_is_in_place))[0] == -signal.SIGKILL
    resumed = embed(TEXTS, params, tmp_path)
    assert len(encoded) == 100 - 2 * 16
    assert resumed.tobytes() == embed(TEXTS, params).tobytes()


def test_a_damaged_shard_is_embedded_again(params, tmp_path, said):
    before = embed(TEXTS, params, tmp_path)
    (shard,) = tmp_path.rglob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-9])
    assert np.array_equal(embed(TEXTS, params, tmp_path), before)
    assert "damaged" in said.text


def test_a_cache_of_a_newer_format_is_refused(params, tmp_path, refusal):
    embed(TEXTS, params, tmp_path)
    (shard,) = tmp_path.rglob("*.safetensors")
    save_file(load_file(shard), shard, metadata={"format_version": "2"})
    assert "format version 2" in refusal(embed, TEXTS, params, tmp_path)


def test_a_large_result_is_mapped(params, tmp_path, monkeypatch):
    small = embed(TEXTS, params)
    monkeypatch.setattr(matrices, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(embedding, "SHARD_TEXTS", 30)
    large = embed(TEXTS, params, tmp_path)
    assert isinstance(large, np.memmap)
    assert np.array_equal(large, small)


def test_the_model_is_loaded_once(params, monkeypatch):
    before = embed(["a"], params)
    monkeypatch.delattr(encoder, "_load")
    assert np.array_equal(embed(["a"], params), before)


def test_a_folder_is_pinned_by_its_content(params, folder, tmp_path, refusal):
    copy = shutil.copytree(folder, tmp_path / "copy")
    pinned = EncoderParams(name=str(copy), revision=encoder_revision(params))
    assert encoder_revision(pinned) == pinned.revision
    (copy / "config.json").write_text("{}")
    assert "files have changed" in refusal(embed, ["a"], pinned)


@pytest.mark.parametrize("file", ["modules.json", "config.json"])
def test_an_encoder_that_brings_code_is_refused_unrun(file, folder, tmp_path, refusal):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Model: ...\n")
    content = json.loads((copy / file).read_text())
    if file == "modules.json":
        content[0]["type"] = "custom.Model"
    else:
        content |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Model", "AutoModel": "custom.Model"}}
    (copy / file).write_text(json.dumps(content))
    assert "needs its own code" in refusal(embed, ["a"], EncoderParams(name=str(copy)))
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_holds_no_whole_encoder_is_refused(folder, tmp_path, refusal):
    assert "not a folder" in refusal(embed, ["a"], EncoderParams(name=str(tmp_path / "gone")))
    assert "not an encoder" in refusal(embed, ["a"], EncoderParams(name=str(tmp_path)))
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "model.safetensors").write_bytes(b"cut")
    assert "cannot load" in refusal(embed, ["a"], EncoderParams(name=str(copy)))


def test_a_model_that_the_hub_lacks_is_one_line(monkeypatch, refusal):
    import huggingface_hub

    def not_found(*arguments, **keywords):
        raise huggingface_hub.errors.EntryNotFoundError("404\nwith many lines")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", not_found)
    assert "has no such model" in refusal(embed, ["a"], EncoderParams(name="nobody/nothing"))


@pytest.mark.parametrize("texts", ["one string", [], ["a", None], [1, 2], ["a", 2]])
def test_what_is_not_a_list_of_texts_is_refused(texts, params, refusal):
    assert refusal(embed, texts, params).startswith("texts: ")


def test_the_default_encoder_matches_the_published_vectors(data, read):
    texts = read(data / "beauty/Beauty.item.json").texts[:40]
    found = embed(texts, EncoderParams())
    reference = np.load(data / "beauty/Beauty.emb-minilm-td.npy")[:40]
    assert (found * reference).sum(axis=1).min() >= 0.999
    assert embed([texts[7]], EncoderParams()).tobytes() == found[7].tobytes()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(params):
    assert (embed(TEXTS, params, device="cuda") * embed(TEXTS, params)).sum(axis=1).min() >= 0.999
