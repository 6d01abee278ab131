import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import sidmill
from sidmill.cli import app

TINY = {"kind": "rqkmeans", "codebook_sizes": [6, 5, 7]}
WORDS = ["red", "green", "blue", "grey"]


@pytest.fixture(scope="session")
def release_of(tmp_path_factory):
    """The folder of a quick release of random vectors, with these keys."""

    def release_of(keys, titles=None):
        folder = tmp_path_factory.mktemp("release")
        vectors = np.random.default_rng(0).normal(size=(len(keys), 8))
        table = {"key": keys, "title": titles or keys, "embedding": vectors.tolist()}
        pl.DataFrame(table).write_parquet(folder / "items.parquet")
        sidmill.fit(folder / "items.parquet", model=TINY, train={"epochs": 1}).save(folder / "release")
        return folder / "release"

    return release_of


@pytest.fixture(scope="session")
def named(release_of):
    """A release whose keys are not item numbers."""
    return release_of(["007", "NA", 'say "hi", é', "9223372036854775808", *(f"sku-{n}" for n in range(56))])


@pytest.fixture
def run():
    """Run a command in this process, and return its output."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A release with a prefix level, and the log that it was fitted with. A title tells its item's cluster."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    clusters = np.arange(48) % len(WORDS)
    items = {
        "key": [f"{n:03}" for n in range(48)],
        "title": [f"{WORDS[cluster]} thing" for cluster in clusters[:-1]] + [""],
        "market": ["us", "us", "de"] * 16,
        "embedding": 10 * np.eye(8)[clusters] + rng.normal(size=(48, 8)),
    }
    pl.DataFrame(items).write_parquet(folder / "items.parquet")
    rows = [(f"u{user}", key) for user in range(30) for key in rng.choice(items["key"], 1 + user % 9, replace=False)]
    log = pl.DataFrame(rows, ["user", "item"], orient="row").with_columns(timestamp=rng.permutation(len(rows)))
    log.write_csv(folder / "log.csv")
    model = {"kind": "rqkmeans", "codebook_sizes": [4, 3, 6], "prefix_columns": ["market"]}
    settings = {"model": model, "train": {"epochs": 1}, "prepare": {"collaborative_weight": 0}}
    sidmill.fit(folder / "items.parquet", interactions=folder / "log.csv", **settings).save(folder / "release")
    return folder / "release"


@pytest.fixture(scope="session")
def histories(shop):
    """Each user's keys, oldest first."""
    log = pl.read_csv(shop.with_name("log.csv"), schema_overrides={"item": pl.String}).sort("timestamp")
    return dict(log.group_by("user").agg("item").rows())


@pytest.fixture(scope="session")
def tiny():
    """Makes a new tokenizer of a few words, and a small random model of one family that has `spare` rows more."""
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    def tiny(family, spare=0, **config):
        words = ["<s>", "<pad>", "</s>", "<unk>", "History", ":", ",", "thing", *WORDS, *map(str, range(40))]
        pieces = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
        pieces.pre_tokenizer = pre_tokenizers.Whitespace()
        if family in ("t5", "bart"):
            pieces.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
        marks = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
        side = "right" if family in ("t5", "bart") else "left"
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces, padding_side=side, **marks)
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        sizes |= {
            "t5": {"d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 1},
            "bart": {"decoder_layers": 1, "decoder_attention_heads": 1, "init_std": 0.3},
        }.get(family, {"intermediate_size": 8, "initializer_range": 0.3})
        sizes |= {"vocab_size": len(words) + spare, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        torch.manual_seed(0)
        kind = hf.AutoModelForSeq2SeqLM if side == "right" else hf.AutoModelForCausalLM
        return tokenizer, kind.from_config(hf.AutoConfig.for_model(family, **sizes, **config)).eval()

    return tiny
