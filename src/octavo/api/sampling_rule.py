"""Sampling parameters, checked against a model and turned into the rule that the runner follows."""

from array import array
from collections.abc import Iterable, Set

from octavo.core.bad_words import banned_next
from octavo.core.checks import wrong
from octavo.core.engine_args import LogprobsMode
from octavo.core.errors import ValidationError
from octavo.core.plan import SamplingRule
from octavo.core.sampling_params import SamplingParams
from octavo.text.tokenizer import Tokenizer

# Kernels compute in float32, where values beyond these would become 0 or infinity.
_TINY, _HUGE = 1e-30, 1e30


def build_rule(
    params: SamplingParams, *, vocab_size: int, eos_token_ids: Set[int], max_logprobs: int, tokenizer: Tokenizer | None
) -> SamplingRule:
    """The rule that a request's samples share. Each still needs its seed."""
    for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        check_in_vocabulary(name, getattr(params, name) or (), vocab_size)
    stop_token_ids = frozenset(params.stop_token_ids or ())
    rule = SamplingRule(
        temperature=params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
        top_p=max(params.top_p, _TINY),
        min_p=params.min_p,
        repetition_penalty=max(_TINY, min(params.repetition_penalty, _HUGE)),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_token_ids=None if params.allowed_token_ids is None else sorted(set(params.allowed_token_ids)),
        bad_words=() if tokenizer is None else _encode_bad_words(params.bad_words or (), tokenizer, vocab_size),
        min_tokens=params.min_tokens,
        stop_token_ids=stop_token_ids if params.ignore_eos else stop_token_ids | eos_token_ids,
        num_logprobs=_count_logprobs("logprobs", params.logprobs, vocab_size, max_logprobs),
        num_prompt_logprobs=_count_logprobs("prompt_logprobs", params.prompt_logprobs, vocab_size, max_logprobs),
    )
    _check_a_token_remains(rule, vocab_size)
    return rule


def rule_for_beams(rule: SamplingRule, width: int, vocab_size: int, mode: LogprobsMode) -> SamplingRule:
    """Each beam lists enough next tokens to fill all the beams, even if every stop token is among them."""
    if mode.endswith("logits"):
        raise ValidationError(f"A beam search adds up logprobs, which --logprobs-mode {mode} hides.", "use_beam_search")
    if (count := width + len(rule.stop_token_ids)) > vocab_size:
        raise wrong("n", f"at most {vocab_size - len(rule.stop_token_ids)} for a beam search on this model", width)
    return SamplingRule(stop_token_ids=rule.stop_token_ids, num_logprobs=max(count, rule.num_logprobs or 0))


def check_in_vocabulary(param: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise wrong(param, f"made of token ids in the model's vocabulary, 0 to {vocab_size - 1}", token_id)


def _count_logprobs(param: str, asked: int | None, vocab_size: int, max_logprobs: int) -> int | None:
    if asked is None:
        return None
    count = vocab_size if asked == -1 else min(asked, vocab_size)
    if max_logprobs != -1 and count > max_logprobs:
        raise wrong(param, f"from 0 to {max_logprobs} (--max-logprobs sets the limit)", asked)
    return count


def _encode_bad_words(words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> list["array[int]"]:
    """A word is spelled with other tokens after a space than at the start of a line, so both spellings are banned."""
    spellings = set()
    for word in words:
        bare = word.lstrip()
        for text in (bare, f" {bare}") if bare else (word,):
            spellings.add(tuple(tokenizer.encode(text, add_special_tokens=False)))
    return [array("i", ids) for ids in sorted(spellings) if ids and max(ids) < vocab_size]


def _check_a_token_remains(rule: SamplingRule, vocab_size: int) -> None:
    """Refuse a rule that bans every token at the start, or once the beginning of a bad word has been written."""
    allowed = range(vocab_size) if rule.allowed_token_ids is None else set(rule.allowed_token_ids)
    if len(allowed) > len(rule.bad_words) + len(rule.stop_token_ids):
        return
    for written in ((), *(word[:-1] for word in rule.bad_words)):
        if not all(token_id in allowed for token_id in written):
            continue
        banned = set(banned_next(rule.bad_words, written, 0, len(written)))
        if len(written) < rule.min_tokens:
            banned |= rule.stop_token_ids
        if banned.issuperset(allowed):
            raise ValidationError(
                "allowed_token_ids, bad_words and the stop tokens that min_tokens masks leave no token to generate.",
                "bad_words" if rule.allowed_token_ids is None else "allowed_token_ids",
            )
