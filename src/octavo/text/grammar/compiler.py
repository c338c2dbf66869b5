"""Compiles constraints for one vocabulary. Importing this loads llguidance."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from octavo.core.checks import check_unicode
from octavo.core.errors import ValidationError
from octavo.core.structured_outputs import KINDS, Reasoning, StructuredOutputsConfig, StructuredOutputsParams
from octavo.text.grammar.guide import Grammar, describe_error
from octavo.text.grammar.lark import after_reasoning, constraint_grammar, literal_text, with_one_special_token
from octavo.text.grammar.schemas import DEFAULT_WHITESPACE, JsonStyle
from octavo.text.grammar.trial import SPECIAL_TOKEN, survives_trial
from octavo.text.tokenizer import Tokenizer

MAX_SOURCE_CHARACTERS = 256 << 10
CACHED_GRAMMARS = 64
# A grammar up to this long is too short to do harm, and is spared the tenth of a second that a trial takes.
_HARMLESS_CHARACTERS = 2048
# It means nothing to someone who wrote a schema or a regex.
_PLACE_IN_LARK = re.compile(r"^(at )?\d+\(\d+\): |\n +\d+ \| (?s:.*)")


@dataclass(frozen=True)
class _Recipe:
    """All that a grammar depends on."""

    kind: str
    source: str
    style: JsonStyle
    reasoning: Reasoning | None
    any_spelling: bool


class GrammarCompiler:
    """Any thread may use it. Building one, and compiling, take too long for the engine's thread or an event loop."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int], config: StructuredOutputsConfig
    ) -> None:
        try:
            vocabulary = LLTokenizer(_describe(tokenizer), max(vocab_size, len(tokenizer)), list(eos_token_ids) or None)
        except ValueError as error:
            raise ValidationError(f"llguidance cannot read this model's tokenizer: {error}") from None
        self._config = config
        special_ids = filter(vocabulary.is_special_token, range(len(tokenizer)))
        special_texts = [text for text in map(tokenizer.token_text, special_ids) if text]
        self._compile = lru_cache(CACHED_GRAMMARS)(partial(_compile, vocabulary, special_texts))

    def compile(self, params: StructuredOutputsParams, reasoning: Reasoning | None, *, any_spelling: bool) -> Grammar:
        """Text that the grammar fixes is spelled as the tokenizer would spell it, unless `any_spelling` is set."""
        config = self._config
        kind = next(kind for kind in KINDS if getattr(params, kind) is not None)
        whitespace = params.whitespace_pattern
        if params.disable_any_whitespace or (whitespace is None and config.disable_any_whitespace):
            whitespace = ""
        style = JsonStyle(
            DEFAULT_WHITESPACE if whitespace is None else _within_limit("whitespace_pattern", whitespace),
            params.disable_additional_properties or config.disable_additional_properties,
        )
        source = _within_limit(kind, _as_text(kind, getattr(params, kind)))
        return self._compile(
            _Recipe(kind, source, style, None if config.enable_in_reasoning else reasoning, any_spelling)
        )


def _describe(tokenizer: Tokenizer) -> str:
    """llguidance overlooks a Metaspace decoder, so it is given the one that SentencePiece models usually have."""
    text = tokenizer.to_json()
    if '"type":"Metaspace"' not in text:
        return text
    spaces = {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}
    decoder = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    return json.dumps(json.loads(text) | {"decoder": decoder})


def _as_text(kind: str, value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValidationError(f"{kind} cannot be written as JSON: {error}.") from None


def _within_limit(name: str, text: str) -> str:
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise ValidationError(f"{name} has {len(text)} characters, and the limit is {MAX_SOURCE_CHARACTERS}.")
    return check_unicode(name, text)


def _compile(vocabulary: LLTokenizer, special_texts: Sequence[str], recipe: _Recipe) -> Grammar:
    answer = constraint_grammar(recipe.kind, recipe.source, recipe.style, vocabulary)
    if len(answer) > _HARMLESS_CHARACTERS and not survives_trial(with_one_special_token(answer, SPECIAL_TOKEN)):
        raise ValidationError("it is too complex: compiling it takes too much time, memory or depth of references.")
    output = "start: @answer" if recipe.reasoning is None else after_reasoning(recipe.reasoning, "@answer", vocabulary)
    # The tokenizer would spell a special token's text with that token, which no string in a grammar matches.
    literals = literal_text(answer)
    options = {"no_forcing": recipe.any_spelling or any(text in literals for text in special_texts)}
    grammars = [
        {"name": "output", "lark_grammar": f"%llguidance {json.dumps(options)}\n{output}"},
        {"name": "answer", "lark_grammar": answer},
    ]
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, json.dumps({"grammars": grammars}), log_level=0, limits=limits)
    first_mask = matcher.compute_bitmask()
    if matcher.is_error():
        message = describe_error(matcher)
        raise ValidationError(message if recipe.kind == "grammar" else _PLACE_IN_LARK.sub("", message))
    return Grammar(matcher, first_mask, matcher.is_accepting(), tuple(vocabulary.eos_tokens))
