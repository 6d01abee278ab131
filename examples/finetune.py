"""Fine-tune distilgpt2 to recommend, retrain the IDs on a catalog that has grown, and carry the model over.

    python examples/finetune.py DATA OUT

DATA is a folder in LC-Rec's layout: an .item.json, an .inter.json and an .npy of the items' vectors.
"""

import argparse
import json
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import sidmill
from sidmill import lm

CPU = not torch.cuda.is_available()
BF16 = torch.cpu._is_avx512_bf16_supported() if CPU else torch.cuda.is_bf16_supported()


class FewTokens(torch.nn.Module):
    """GPT-2 with only the embeddings of `tokens`. Its 50,000 words would double the cost, and no history holds them."""

    def __init__(self, model, tokens):
        super().__init__()
        self.body, self.tokens = model.transformer, torch.tensor(sorted(tokens), device=model.device)
        self.rows = torch.nn.Parameter(self.body.wte.weight[self.tokens].detach())

    def logits(self, hidden):
        with torch.autocast(hidden.device.type, enabled=False):  # GPT-2's are too large for bfloat16 to tell apart
            return hidden.float() @ self.rows.T

    def forward(self, input_ids):
        """The loss at every position. The padding is -1."""
        places = torch.searchsorted(self.tokens, input_ids)
        hidden = self.body(inputs_embeds=self.rows[places[:, :-1]], use_cache=False).last_hidden_state
        real = input_ids[:, 1:] >= 0
        return {"loss": torch.nn.functional.cross_entropy(self.logits(hidden[real]), places[:, 1:][real])}

    def head(self, hidden):
        """A stand-in for the model's own, under which no other token can come."""
        logits = torch.full((*hidden.shape[:-1], len(self.body.wte.weight)), -torch.inf, device=hidden.device)
        return logits.index_copy_(-1, self.tokens, self.logits(hidden))


def train(model, tokenizer, folder, epochs, rate):
    """A user's last example holds the earlier ones, so one pass over it does the work of them all."""
    examples = pl.read_parquet(folder / "train.parquet").filter(task="next_item")
    examples = examples.unique("user", keep="last", maintain_order=True)
    texts = tokenizer((examples["prompt"] + examples["completion"]).to_list())["input_ids"]
    small = FewTokens(model, {*tokenizer.added_tokens_decoder, *(token for text in texts for token in text)})

    def padded(batch):
        return {
            "input_ids": torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in batch], True, -1)
        }

    settings = TrainingArguments(
        folder / "trainer",
        num_train_epochs=epochs,
        learning_rate=rate,
        warmup_steps=0.05,
        per_device_train_batch_size=24,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        logging_steps=50,
        bf16=BF16,
        use_cpu=CPU,
    )
    Trainer(small, settings, padded, [{"input_ids": text} for text in texts]).train()
    model.transformer.wte.weight.data[small.tokens] = small.rows.data


def score(model, tokenizer, release, folder, cases):
    """Recall@10 on `cases`, beside that of the most popular items. Neither repeats an item of the prompt."""
    seen, small = cases["history"].to_list(), FewTokens(model, tokenizer.added_tokens_decoder)
    with torch.autocast(model.device.type, torch.bfloat16, BF16), patch.object(model.lm_head, "forward", small.head):
        found = lm.Decoder(release, tokenizer, model).recommend(cases["prompt"], 10, exclude=seen)

    learnt = pl.read_parquet(folder / "train.parquet").filter(task="next_item")
    firsts = learnt.filter(pl.col("history").list.len() == 1)["history"].list.first()
    counts = pl.concat([learnt["key"], firsts]).alias("key").value_counts().sort("count", "key", descending=True)
    popular = [[key for key in counts["key"][:20] if key not in history][:10] for history in seen]
    real = [len(set(keys)) == 10 and all(key in release for key in keys) for keys in found]
    figures = {"users": len(cases), "real": np.mean(real)}
    for name, lists in {"recall_10": found, "popularity": popular}.items():
        hits = np.array([key in keys for key, keys in zip(cases["key"], lists, strict=True)])
        figures |= {name: hits.mean(), f"{name}_error": hits.std() / len(hits) ** 0.5}
    return figures


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="Any size of GPT-2.")
    parser.add_argument("--init", default="words", choices=["words", "codebooks", "transformers"])
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--users", type=int, default=2000, help="How many to score.")
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--params", type=Path, help="A params file for the IDs.")
    parser.add_argument("--no-retrain", action="store_true", help="Stop after the first score.")
    given = parser.parse_args(arguments)
    out, results = given.out, {}
    files = [list(given.data.glob(f"*.{end}")) for end in ("item.json", "inter.json", "npy")]
    if any(len(found) != 1 for found in files):
        parser.error(f"{given.data} must hold one .item.json, one .inter.json and one .npy.")

    def report(name, release, folder, changed=()):
        """Scores a seeded sample of all users, and one of those whose held-out item is `changed`."""
        cases = pl.read_parquet(folder / f"{given.split}.parquet")
        cases = cases[np.random.default_rng(0).permutation(len(cases))]
        for row, some in {name: cases, f"{name}, new and moved": cases.filter(pl.col("key").is_in(changed))}.items():
            if len(some):
                results[row] = score(model, tokenizer, release, folder, some[: given.users])
                results[row]["cpu_seconds"] = time.process_time()
                print(row, {figure: round(float(value), 4) for figure, value in results[row].items()}, flush=True)
        (out / "results.json").write_text(json.dumps(results, indent=2))

    def save(name):
        model.save_pretrained(out / name)
        tokenizer.save_pretrained(out / name)

    # The first catalog lacks a twentieth of the items, which arrive later.
    (titles,), (log,), (vectors,) = files
    titles, vectors = json.loads(titles.read_bytes()), np.load(vectors).astype(np.float32)
    keys = [str(row) for row in range(len(vectors))]
    items = pl.DataFrame({"key": keys, "title": [titles[key].get("title") for key in keys], "embedding": vectors})
    early = items.filter(np.random.default_rng(0).random(len(items)) > 0.05)
    first = sidmill.fit(early, out / "first", interactions=log, params=given.params)
    lm.export(first, "sft", out / "first-sft", history=10)

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    quick = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu_pytorch_tanh"}
    model = AutoModelForCausalLM.from_pretrained(given.model, attn_implementation="eager", **quick)
    model.generation_config.renormalize_logits = True  # it learns nothing of other tokens, so they must not count
    model.to("cpu" if CPU else "cuda")
    lm.add_tokens(first, tokenizer, model, given.init)
    train(model, tokenizer, out / "first-sft", given.epochs, given.lr)
    save("first-model")
    report("fine-tuned", first, out / "first-sft")
    if given.no_retrain:
        return

    second = sidmill.fit(items, out / "second", interactions=log, previous=first, params=given.params)
    lm.export(second, "sft", out / "second-sft", history=10)
    lm.export(second, "sft", out / "update-sft", history=10, since=first)
    changed = [key for key in second if key not in first or first[key] != second[key]]
    lm.add_tokens(second, tokenizer, model, given.init)
    report("retrained IDs", second, out / "second-sft", changed)
    train(model, tokenizer, out / "update-sft", 1, given.lr / 2)
    save("second-model")
    report("updated", second, out / "second-sft", changed)


if __name__ == "__main__":
    main()
