"""From a request's structured output and thinking budget to the guide that each of its samples gets."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, ValidationError
from octavo.core.plan import SamplingRule
from octavo.core.sampling_params import SamplingParams
from octavo.core.sequence import Guide
from octavo.core.structured_outputs import StructuredOutputsConfig, StructuredOutputsParams
from octavo.text.grammar.guide import GrammarGuide, MaskRule
from octavo.text.grammar.messages import Vocabulary
from octavo.text.grammar.pool import Grammar, GrammarPool
from octavo.text.grammar.recipe import write_recipe
from octavo.text.grammar.supervisor import Budget
from octavo.text.grammar.thinking_budget import BudgetGuide, ThinkingBudget
from octavo.text.parsing.reasoning import REASONING_FORMATS, ReasoningFormat
from octavo.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

OpenPool: TypeAlias = Callable[[Callable[[], Vocabulary], Budget], GrammarPool]

_MARKER_TOKENS = 32
"""So many of a prompt's last tokens hold any marker that it ends with."""


def named_reasoning_format(args: EngineArgs) -> ReasoningFormat | None:
    name = StructuredOutputsConfig.read(args.structured_outputs_config).reasoning_parser
    if name and name not in REASONING_FORMATS:
        raise SettingError(f"reasoning_parser must be one of {', '.join(REASONING_FORMATS)}, not {name!r}.")
    return REASONING_FORMATS.get(name)


def prompt_ending(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    return tokenizer.decode(token_id for token_id in token_ids[-_MARKER_TOKENS:] if isinstance(token_id, int))


def is_constrained(params: SamplingParams) -> bool:
    return params.structured_outputs is not None or params.thinking_token_budget is not None


class Constraints:
    """Any thread may use it."""

    def __init__(
        self,
        config: StructuredOutputsConfig,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Sequence[int],
        grammar_budget: Budget = Budget(),
        open_pool: OpenPool = GrammarPool,
    ) -> None:
        if config.backend not in ("auto", "guidance"):
            logger.warning("Structured output runs on llguidance, in place of %s.", config.backend)
        self._config = config
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._lock = threading.Lock()
        self._grammar_budget = grammar_budget
        self._open_pool = open_pool
        self._pool: GrammarPool | None = None
        self._has_fallen_back = False

    def compile(self, params: SamplingParams, rule: SamplingRule, cache_salt: str | None) -> Future[Grammar] | None:
        """Begin on the request's grammar, if it has one. Cancelling the future stops the work."""
        if (wanted := params.structured_outputs) is None:
            return None
        write = partial(
            write_recipe,
            config=self._config,
            reasoning=params.reasoning,
            # The tokenizer's own spelling of a fixed text might use a token that the request bans.
            any_spelling=rule.allowed_token_ids is not None or bool(rule.bad_words),
            cache_salt=cache_salt,
        )
        recipes = []
        with _blaming(wanted):
            if wanted.fallback_grammar is not None:
                with suppress(ValidationError):
                    recipes.append(write(wanted))
                wanted = replace(wanted, grammar=wanted.fallback_grammar)
            recipes.append(write(wanted))
        return self._get_pool().compile(recipes)

    def guide_maker(
        self, params: SamplingParams, rule: SamplingRule, compiling: Future[Grammar] | None
    ) -> Callable[[], Guide] | None:
        """This waits for the result of `compile`."""
        follow_grammar = None
        if compiling is not None and (wanted := params.structured_outputs) is not None:
            with _blaming(wanted):
                grammar = compiling.result()
                follow_grammar = partial(
                    GrammarGuide, self._get_pool(), grammar, MaskRule(grammar.start.result(), rule)
                )
            if wanted.fallback_grammar == grammar.recipe.source != wanted.grammar and not self._has_fallen_back:
                self._has_fallen_back = True
                logger.warning("A request's %s could not be enforced in full; later ones are not logged.", wanted.param)
        if params.thinking_token_budget is None:
            return follow_grammar
        if params.reasoning is None:
            message = "thinking_token_budget needs a model that reasons; name its format with --reasoning-parser."
            raise ValidationError(message, "thinking_token_budget")
        closing = self._tokenizer.encode(params.reasoning.closing, add_special_tokens=False)
        budget = ThinkingBudget(
            params.thinking_token_budget, params.reasoning, closing, self._tokenizer, self._vocab_size
        )
        return partial(_keep_to_budget, budget, follow_grammar)

    def close(self) -> None:
        """End the grammar processes. Dropping this object does so too."""
        if self._pool is not None:
            self._pool.close()

    def _get_pool(self) -> GrammarPool:
        with self._lock:
            if self._pool is None:
                vocabulary = partial(_describe_vocabulary, self._tokenizer, self._vocab_size, self._eos_token_ids)
                self._pool = self._open_pool(vocabulary, self._grammar_budget)
                weakref.finalize(self, self._pool.close)
            return self._pool


def _keep_to_budget(budget: ThinkingBudget, follow_grammar: Callable[[], Guide] | None) -> Guide:
    return BudgetGuide(budget, None if follow_grammar is None else follow_grammar())


@contextmanager
def _blaming(wanted: StructuredOutputsParams) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ValidationError(f"{wanted.param} cannot be followed: {error}", wanted.param) from None


def _describe_vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> Vocabulary:
    return Vocabulary(tokenizer.to_json(), max(vocab_size, len(tokenizer)), eos_token_ids)
