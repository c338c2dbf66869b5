"""Admission control: the cost of one job, and the bounds on all open jobs together, which also bound the memory.

A cost is what a job may make the server hold and send, as one number that is known before any of it runs. Its unit is a
token of output, which is about 12 bytes to hold. The other weights are relative to that.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from octavo.api.intake import CheckedRequest
from octavo.core import environment
from octavo.core.errors import ValidationError
from octavo.server.errors import unavailable
from octavo.server.picture_queue import PictureQueue

SAMPLE_COST = 256
PROMPT_TOKEN_COST = 4
"""For each sample: the engine copies the prompt for it, and its choice may repeat the prompt."""
LOGPROB_COST = 4
"""It is 8 bytes to hold, but up to a hundred to send."""
_CHARACTERS_PER_COST = 4
"""A choice may echo a text that truncation has cut to a few tokens."""
_BYTES_PER_COST = 12
MIN_DEFAULT_MAX_TOKENS = 4096


@dataclass(frozen=True)
class Cost:
    total: int
    num_sequences: int
    prompt_tokens: int
    """Over all sequences."""
    longest_prompt: int
    kept: int
    """The output tokens and logprobs of all sequences but one. Those that have ended are held until the last one ends,
    and the KV cache bounds only sequences that are running."""
    pixel_bytes: int = 0
    """Of the resized pictures, which a prompt's samples share."""

    @classmethod
    def of(cls, prompts: Sequence[CheckedRequest]) -> "Cost":
        n = prompts[0].params.n
        rule = prompts[0].rule
        per_token = count_logprobs(rule.num_logprobs)  # A beam's rule counts the candidates that it weighs.
        per_prompt_token = count_logprobs(rule.num_prompt_logprobs)
        total = kept = prompt_tokens = longest = 0
        for prompt in prompts:
            length = len(prompt.token_ids)
            num_logprobs = prompt.max_tokens * per_token + length * per_prompt_token
            prompt_cost = max(PROMPT_TOKEN_COST * length, len(prompt.text or "") // _CHARACTERS_PER_COST)
            total += n * (SAMPLE_COST + prompt_cost + prompt.max_tokens + LOGPROB_COST * num_logprobs)
            kept += n * (prompt.max_tokens + num_logprobs)
            prompt_tokens += n * length
            longest = max(longest, length)
        num_sequences = n * len(prompts)
        pixel_bytes = sum(picture.num_bytes for prompt in prompts for picture in prompt.pictures)
        total += pixel_bytes // _BYTES_PER_COST
        return cls(total, num_sequences, prompt_tokens, longest, kept - kept // num_sequences, pixel_bytes)


def count_logprobs(num_likeliest: int | None) -> int:
    """At one position: its own token's, and the likeliest tokens'."""
    return 0 if num_likeliest is None else 1 + num_likeliest


def check_num_sequences(count: int) -> None:
    if count > (limit := environment.count("VLLM_MAX_N_SEQUENCES")):
        raise ValidationError(f"n times the number of prompts must be at most {limit}.", "n")


def fit_to_limit(prompts: list[CheckedRequest], limit: int) -> tuple[list[CheckedRequest], Cost]:
    """The prompts and their cost, or `ValidationError` if that is over the limit.

    A request that names no `max_tokens` has not asked for a whole context, so it gets as many as the limit allows.
    """
    cost = Cost.of(prompts)
    params = prompts[0].params
    if cost.total <= limit:
        return prompts, cost
    per_token = 1 + LOGPROB_COST * count_logprobs(prompts[0].rule.num_logprobs)
    fixed = cost.total - params.n * per_token * sum(prompt.max_tokens for prompt in prompts)
    affordable = (limit - fixed) // (cost.num_sequences * per_token)
    if params.max_tokens is None and affordable >= max(MIN_DEFAULT_MAX_TOKENS, params.min_tokens):
        prompts = [replace(prompt, max_tokens=min(prompt.max_tokens, affordable)) for prompt in prompts]
        return prompts, Cost.of(prompts)
    remedy = f"Set max_tokens to at most {affordable}, or ask" if affordable > 0 else "Ask"
    pictures = f"Its pictures cost {cost.pixel_bytes // _BYTES_PER_COST}. " if cost.pixel_bytes else ""
    raise ValidationError(
        f"The request costs {cost.total} and may cost {limit} (--max-request-cost): each of its {cost.num_sequences} "
        f"samples costs {SAMPLE_COST}, {PROMPT_TOKEN_COST} for each token of its prompt, 1 for each that it may "
        f"generate and {LOGPROB_COST} for each logprob. {pictures}{remedy} for a smaller n, fewer prompts or fewer "
        "logprobs.",
        "n" if params.n > 1 else "max_tokens" if affordable > 0 else "prompt",
    )


class Budget:
    """An amount that requests share, and that no one of them can use up.

    A request counts for at most half of it, and must leave an eighth of its own size free, so large requests are
    turned away before small ones. An unused budget takes any request, so a retry can always succeed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0

    def share(self, size: int) -> int:
        """What a request of this size counts for."""
        return min(size, max(self.capacity // 2, 1))

    def shortfall(self, size: int) -> int:
        return max(self.used + size + size // 8 - self.capacity, 0) if self.used and size else 0


class Queue:
    """Counts the open jobs, be they waiting or running."""

    def __init__(
        self, max_sequences: int, max_tokens: int, max_kept: int, count_prefilled_tokens: Callable[[], int]
    ) -> None:
        self._sequences = Budget(max_sequences)
        self._tokens = Budget(max_tokens)
        self._kept = Budget(max_kept)
        self._count_prefilled_tokens = count_prefilled_tokens
        self.num_jobs = 0
        self.busy = asyncio.Event()
        self.empty = asyncio.Event()
        self.empty.set()
        self._output_freed = asyncio.Event()
        self.pictures = PictureQueue()

    def check_capacity(self, num_sequences: int, cost: Cost | None = None) -> None:
        """The sequences are known before any prompt is tokenised, and the cost only after."""
        num_tokens = 0 if cost is None else self._count_tokens(cost)
        if self._sequences.shortfall(num_sequences):
            limit = f"--max-num-queued-reqs is {self._sequences.capacity}"
        elif (shortfall := self._tokens.shortfall(num_tokens)) and shortfall > self._count_prefilled_tokens():
            limit = f"--max-num-queued-tokens is {self._tokens.capacity}"
        else:
            return
        raise unavailable(f"The queue is full ({limit}); try again later.")

    @contextmanager
    def holding(self, cost: Cost) -> Iterator[None]:
        self.check_capacity(cost.num_sequences, cost)
        num_sequences = self._sequences.share(cost.num_sequences)
        num_tokens = self._count_tokens(cost)
        self._add(1, num_sequences, num_tokens)
        try:
            with self.pictures.holding(cost.pixel_bytes):
                yield
        finally:
            self._add(-1, -num_sequences, -num_tokens)

    async def reserve_output(self, cost: Cost) -> None:
        """Wait until the job's output has room. Most jobs end long before their limit, so this is no 503."""
        while self._kept.shortfall(self._kept.share(cost.kept)):
            await self._output_freed.wait()
        self._kept.used += self._kept.share(cost.kept)

    def free_output(self, cost: Cost) -> None:
        if cost.kept:
            self._kept.used -= self._kept.share(cost.kept)
            self._output_freed.set()
            self._output_freed.clear()

    def _count_tokens(self, cost: Cost) -> int:
        """The longest prompt counts in full, so that a prompt over the limit keeps others from queueing behind it."""
        return max(self._tokens.share(cost.prompt_tokens), cost.longest_prompt)

    def _add(self, num_jobs: int, num_sequences: int, num_tokens: int) -> None:
        self.num_jobs += num_jobs
        self._sequences.used += num_sequences
        self._tokens.used += num_tokens
        if self.num_jobs:
            self.busy.set()
            self.empty.clear()
        else:
            self.empty.set()
            self.busy.clear()
