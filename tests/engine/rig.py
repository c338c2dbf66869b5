"""The real engine over the fake model, with what it says written down and its books open to audit."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise

from octavo import EngineArgs
from octavo.core.plan import SamplingRule
from octavo.core.sequence import SequenceRequest
from octavo.engine.startup import build_engine
from tests.engine.fake_drafter import DRAFTER_STATES, DraftingExecutor
from tests.engine.fake_model import HYBRID_SHAPES, SHAPES, FakeExecutor, Reference, draw, score


@dataclass
class Output:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


def solo_output(states, request):
    """What a request with no stop matcher must produce."""
    model, rule, prompt = Reference(states, request.adapter), request.rule, request.prompt_token_ids
    hiddens = [model.feed(token_id) for token_id in prompt]
    output, hidden = Output(finish_reason="length"), hiddens[-1]
    if rule.num_prompt_logprobs is not None:
        output.prompt_logprobs = list(map(score, hiddens, prompt[1:]))
    for _ in range(request.max_tokens):
        token_id = draw(hidden, rule)
        output.token_ids.append(token_id)
        if rule.num_logprobs is not None:
            output.logprobs.append(score(hidden, token_id))
        if token_id in rule.stop_token_ids:
            output.finish_reason = "stop"
            output.stop_reason = None if token_id == request.eos_token_id else token_id
            break
        hidden = model.feed(token_id)
    return output


def audit_pool(pool, holds):
    held = Counter(holds)
    assert held == {block: count for block, count in enumerate(pool._holders) if count}
    assert pool.num_free == pool.num_blocks - len(held)
    assert sorted([*held, *pool._blank, *pool._idle]) == list(range(len(pool._holders)))
    assert {block: key for key, block in pool._block_of.items()} == pool._key_of
    assert pool._idle.keys() <= pool._key_of.keys() <= pool._idle.keys() | held.keys()


class Rig:
    def __init__(self, shape="full", transfer=None, **settings):
        self.states = (SHAPES | HYBRID_SHAPES)[shape]
        self.args = EngineArgs("fake", **{"block_size": 4, **settings})
        method = self.args.drafting and self.args.drafting.method
        self.args.speculation = method is not None
        self.executor = DraftingExecutor(self.states, method) if method in DRAFTER_STATES else FakeExecutor(self.states)
        if method:  # A model that is large enough for drafts to pay.
            sizes = {"num_parameters": 90_000_000, "num_active_parameters": 90_000_000, "weight_bytes": 400_000_000}
            self.executor.model_info = replace(self.executor.model_info, **sizes)
        self.executor.max_steps_in_flight = 2 if self.args.async_scheduling else self.args.pipeline_parallel_size
        self.executor.transfer = transfer and transfer(self.executor)
        self.engine = build_engine(self.args, self.executor)
        self.scheduler = self.engine._scheduler
        self.pool = self.scheduler._cache.pool
        self.requests = []
        self.outputs = defaultdict(Output)
        self.cached = {}
        self.finish_order = []
        self.touched = set()
        self._allocate, self.pool.allocate = self.pool.allocate, self._allocate_poisoned

    def _allocate_poisoned(self):
        block = self._allocate()
        self.touched.add(block)
        self.executor.wipe_before_next_plan(block)
        return block

    def add(self, prompt, max_tokens=4, rule=None, **options):
        sequence_id = len(self.requests)
        request = SequenceRequest(sequence_id, prompt, rule or SamplingRule(seed=sequence_id), max_tokens, **options)
        self.engine.add(request)
        self.requests.append(request)
        return sequence_id

    def record(self, updates):
        for update in updates:
            output = self.outputs[update.sequence_id]
            assert output.finish_reason is None
            assert update.token_ids or update.finish_reason
            if output.token_ids:
                assert update.prompt_logprobs is None
            else:
                output.prompt_logprobs = update.prompt_logprobs
            assert self.cached.setdefault(update.sequence_id, update.num_cached_tokens) == update.num_cached_tokens
            output.token_ids += update.token_ids
            output.logprobs += update.logprobs
            output.finish_reason, output.stop_reason = update.finish_reason, update.stop_reason
            if update.finish_reason:
                self.finish_order.append(update.sequence_id)
        return [update.sequence_id for update in updates]

    def step(self):
        """Returns the sequences that got an update."""
        return self.record(self.engine.step())

    def drain(self):
        while self.engine.has_work:
            before = self.executor.computed_tokens
            self.step()
            assert self.executor.computed_tokens > before
        self.audit()

    def run(self, prompt, max_tokens=1, **options):
        """Run one sequence to its end, check it, and return how many tokens came from the cache."""
        sequence_id = self.add(prompt, max_tokens, **options)
        self.drain()
        assert self.outputs[sequence_id] == self.expected(sequence_id)
        return self.cached[sequence_id]

    def expected(self, sequence_id):
        return solo_output(self.states, self.requests[sequence_id])

    def check_outputs(self):
        for request in self.requests:
            assert self.outputs[request.sequence_id] == self.expected(request.sequence_id)

    def audit(self):
        """Every block is held by exactly the running sequences that list it, or is on exactly one free list."""
        scheduler = self.scheduler
        audit_pool(self.pool, (block for sequence in scheduler._running for block in sequence.lease.blocks()))
        if self.engine.info.slots.count:
            cache = scheduler._cache
            holdings = [cache._holdings[sequence.lease] for sequence in scheduler._running]
            own = [holding.slot for holding in holdings]
            audit_pool(cache.slots, [*own, *cache._held_for_step, *(s for one in holdings for s in one.borrowed())])
            assert len(holdings) == len(cache._holdings) and cache.slots._key_of.keys().isdisjoint(own)
        assert len(scheduler._running) + self.engine.stats().num_waiting == len(scheduler._jobs)
        for queue in (scheduler._running, scheduler._waiting):
            assert all(first.precedence < second.precedence for first, second in pairwise(queue))
        assert len(scheduler._running) <= self.engine.info.max_num_seqs
