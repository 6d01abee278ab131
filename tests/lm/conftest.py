import pytest

from tests.releases import WORDS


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
