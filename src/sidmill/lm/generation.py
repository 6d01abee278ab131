"""What `transformers`' `generate` needs, besides a mask, to give nothing but real IDs.

A mask sees only scores, and a callback only tokens. Neither can stop the model's own settings for prose from banning
every ID, or beam search from returning beams that died. So `generate` is wrapped, for the calls that hold one of ours.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

# A model's own settings that ban or penalize the tokens of IDs, and the value that turns each off.
FOR_PROSE = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
    "exponential_decay_length_penalty": None,
}


class Constraint(ABC):
    """A logits processor, or a `prefix_allowed_tokens_fn`, that holds a model to IDs."""

    @abstractmethod
    def settings(self, model: Any, call: dict[str, Any]) -> dict[str, Any]:
        """What to change in the keywords `call` of `model.generate`, so that whole IDs come out."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Constraint":
        return self  # `transformers` copies the arguments of `generate`


@cache
def wrap_generate() -> None:
    """Once in a process. A call of `generate` that has no `Constraint` is passed on as it is."""
    from transformers import GenerationMixin

    plain = GenerationMixin.generate

    @wraps(plain)
    def generate(model: Any, *arguments: Any, **call: Any) -> Any:
        given = [call.get("prefix_allowed_tokens_fn"), *(call.get("logits_processor") or ())]
        if constraint := next((each for each in given if isinstance(each, Constraint)), None):
            return _generate(lambda **changed: plain(model, *arguments, **call | changed), model, call, constraint)
        return plain(model, *arguments, **call)

    GenerationMixin.generate = generate


def _generate(run: Callable[..., Any], model: Any, call: dict[str, Any], constraint: Constraint) -> Any:
    """What the call asks for wins. The model and its settings are left as they are."""

    def asked(name: str) -> Any:
        return call.get(name, getattr(call.get("generation_config"), name, None))

    def own(name: str) -> Any:
        return getattr(model.generation_config, name, None)

    defaults = dict[str, Any](FOR_PROSE)
    # Sampling within a beam search kills most beams, so a call that asks for one does not get the other as well.
    if (asked("num_beams") or 1) > 1:
        defaults["do_sample"] = False
    elif asked("do_sample"):
        defaults["num_beams"] = 1
    changed = {name: off for name, off in defaults.items() if asked(name) is None and own(name) not in (None, off)}
    changed |= constraint.settings(model, call)

    def setting(name: str) -> Any:
        return changed.get(name, own(name) if asked(name) is None else asked(name))

    if (setting("num_beams") or 1) == 1 or call.get("stopping_criteria"):  # those may end a living beam early
        return run(**changed)
    output = run(**changed, return_dict_in_generate=True)
    _replace_dead_beams(output, setting("num_return_sequences") or 1)
    return output if setting("return_dict_in_generate") else output.sequences


def _replace_dead_beams(output: Any, each: int) -> None:
    """Beam search fills a prompt's `each` places with unfinished beams if it must. Those become copies of its best."""
    lengths = (output.beam_indices >= 0).sum(1).view(-1, each)
    prompts, places = (lengths < lengths[:, :1]).nonzero().T
    for table in (output.sequences, output.beam_indices, output.sequences_scores):
        if table is not None:
            table[prompts * each + places] = table[prompts * each]
