"""The time to mask one decoding step: `sidmill.lm`'s processor against the `sidmill.Trie` callback, inside `generate`.

    python -m benchmarks.masking

The models have the real vocabularies and one small random layer, as the mask sees nothing but their scores.
"""

import time

import numpy as np
import polars as pl
import torch
import transformers as hf

import sidmill
from sidmill import lm
from sidmill.ids import code_columns, vocabulary
from sidmill.release.files import parquet_bytes

ITEMS, SIZES, PROMPTS, BEAMS, HISTORY = 1_000_000, [256, 256, 256], 64, 20, 20
LAYER = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
MODELS = {
    "GPT-2": ("openai-community/gpt2", hf.GPT2LMHeadModel, {"n_embd": 16, "n_layer": 1, "n_head": 1}),
    "T5": ("google-t5/t5-small", hf.T5ForConditionalGeneration, {"d_model": 16, "num_layers": 1, "num_heads": 1}),
    "BART": (
        "facebook/bart-large-cnn",
        hf.BartForConditionalGeneration,
        {"d_model": 16} | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in LAYER.items()},
    ),
}


class Timed(hf.LogitsProcessor):
    def __init__(self, processor):
        self.processor, self.seconds = processor, []

    def __call__(self, input_ids, scores):
        start = time.process_time()
        scores = self.processor(input_ids, scores)
        self.seconds.append(time.process_time() - start)
        return scores


def random_release():
    ids = np.stack(np.unravel_index(np.random.default_rng(0).choice(np.prod(SIZES), ITEMS, replace=False), SIZES), 1)
    table = pl.DataFrame([pl.Series("key", np.arange(ITEMS)).cast(pl.String), *code_columns(ids)])
    manifest = {"name": "random", "items": ITEMS, "codebook_sizes": SIZES}
    return sidmill.Release(manifest, {"ids.parquet": parquet_bytes(table)})


def compare(release, name, kind, shape):
    """The seconds of each step for the callback, the mask, and the mask with exclusions, and whether the two agree.

    They agree if every step's masked scores are the same, and each prompt gets the same keys with the same totals.
    """
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens([token for level in vocabulary(SIZES) for token in level])
    model = kind(kind.config_class(vocab_size=len(tokenizer), decoder_start_token_id=2, **shape)).eval()
    seen = np.random.default_rng(0).integers(ITEMS, size=(PROMPTS, HISTORY))
    inputs = tokenizer(["".join(release.tokens(keys[0])) for keys in seen], return_tensors="pt")
    search = {"num_beams": BEAMS, "num_return_sequences": BEAMS, "pad_token_id": 0, "length_penalty": 0.0}
    kept = {"return_dict_in_generate": True, "output_scores": True}

    trie, decoder = sidmill.Trie(release, tokenizer), lm.Decoder(release, tokenizer, model)
    callback = Timed(hf.PrefixConstrainedLogitsProcessor(trie, BEAMS))  # what `prefix_allowed_tokens_fn` becomes
    length = {"max_new_tokens": trie.levels, "forced_eos_token_id": None}
    expected = model.generate(**inputs, **search, **kept, **length, logits_processor=[callback])
    mask, excluding = Timed(decoder.mask(inputs)), Timed(decoder.mask(inputs, exclude=seen))
    length = {"max_new_tokens": mask.processor.max_new_tokens}
    found = model.generate(**inputs, **search, **kept, **length, logits_processor=[mask])
    model.generate(**inputs, **search, **length, logits_processor=[excluding])

    def results(output, keys):  # a set, since two keys with the very same total may come in either order
        return set(zip(np.arange(len(keys)) // BEAMS, keys, output.sequences_scores.tolist(), strict=True))

    keys = [key for each in mask.processor.keys(found) for key in each]
    same = results(found, keys) == results(expected, trie.keys(expected.sequences))
    same &= all(map(torch.equal, found.scores, expected.scores))
    return np.array([each.seconds[: trie.levels] for each in (callback, mask, excluding)]), same


if __name__ == "__main__":
    torch.set_num_threads(1)
    release = random_release()
    print(f"{ITEMS:,} items, {PROMPTS} prompts × {BEAMS} beams; CPU ms a step, on one thread\n")
    print(f"| model | callback | `IdMask` | ratio | least of any step | with {HISTORY} items excluded | same |")
    print("|---|---|---|---|---|---|---|")
    for model, made_of in MODELS.items():
        seconds, same = compare(release, *made_of)
        slow, fast, excluding = 1000 * seconds.mean(1)
        ratios = f"{slow / fast:.0f} | {min(seconds[0] / seconds[1]):.0f}"
        print(f"| {model} | {slow:.0f} | {fast:.1f} | {ratios} | {excluding:.1f} | {'yes' if same else 'NO'} |")
