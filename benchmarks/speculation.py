"""What the default speculation (n-grams) gains and costs, closely enough to show 3% on a noisy machine.

    python speculation.py [WORKLOAD ...] [--model MODEL] [--quantization int4] [--seconds 20]

Two launches of one command can differ by 5%, and a shared machine drifts by more. So one process holds two engines
over the same weights, one with `--no-speculation`. They get the same requests, and whichever is behind takes the next
step. The interval covers 95%, from the spread of the rounds. Both must give the same tokens.
"""

import argparse
import itertools
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pydoc_data.topics import topics

import numpy as np
from drafts import CHATS, COPYING, MEDIUM

from octavo import EngineArgs
from octavo.api.startup import read_small_files
from octavo.core.default_speculation import choose_speculation
from octavo.core.memory import size_memory
from octavo.core.plan import SamplingRule
from octavo.core.sequence import SequenceRequest
from octavo.engine.engine import Engine
from octavo.engine.startup import build_engine, build_scheduler
from octavo.executor.in_process import InProcessExecutor

MIN_ROUNDS = 5
USUAL = SamplingRule(temperature=0.8, top_k=40, top_p=0.95)
Requests = list[tuple[list[int], SamplingRule, int]]
"""Each is a prompt, a rule and the tokens to generate."""


class Workloads:
    """Each method gives the requests of one round. The last five are modelled on loadgen.py's."""

    def __init__(self, args: EngineArgs) -> None:
        self._tokenizer = read_small_files(args)[1]
        self._text = self._tokenizer.encode(" ".join(" ".join(topics.values()).split())[:200_000])
        self._chats = itertools.cycle(CHATS.values())

    def copy(self) -> Requests:
        return [(self._chat(COPYING["copy"]), SamplingRule(), 112)]

    def edit(self) -> Requests:
        return [(self._chat(COPYING["edit"]), SamplingRule(), 112)]

    def prose(self) -> Requests:
        """Chats at a temperature of 1, which seldom repeat themselves."""
        return [(self._chat(next(self._chats)), SamplingRule(temperature=1), 64)]

    def noise(self) -> Requests:
        """Nothing repeats, and each request has 4,096 cached tokens to index and search."""
        return [(self._text[:4096], SamplingRule(temperature=100), 16)]

    def decoys(self) -> Requests:
        """The worst case: a vocabulary of 16 tokens, so that matches abound and every guess is a blind one."""
        return [(self._prompt(32), SamplingRule(temperature=100, allowed_token_ids=range(1000, 1016)), 64)]

    def single(self) -> Requests:
        return [(self._prompt(32), USUAL, 64)]

    def prefill(self) -> Requests:
        """Short prompts, which show a cost for each request most."""
        return [(self._prompt(64), USUAL, 1)]

    def batch(self) -> Requests:
        return [(self._prompt(8), USUAL, 32) for _ in range(16)]

    def long(self) -> Requests:
        return [(self._text[:4096] + self._prompt(8), USUAL, 64)]

    def agents(self) -> Requests:
        return [(self._text[:768] + self._prompt(8), USUAL, 32) for _ in range(8)]

    def _prompt(self, length: int) -> list[int]:
        start = random.randrange(len(self._text) - length)
        return self._text[start : start + length]

    def _chat(self, text: str) -> list[int]:
        chat = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
        return self._tokenizer.encode(chat, add_special_tokens=False)


@dataclass
class Side:
    engine: Engine
    tokens: dict[int, list[int]] = field(default_factory=dict)
    num_tokens: int = 0
    num_steps: int = 0
    seconds: float = 0

    def step(self) -> None:
        start = time.perf_counter()
        updates = self.engine.step()
        self.seconds += time.perf_counter() - start
        self.num_steps += 1
        for update in updates:
            self.tokens.setdefault(update.sequence_id, []).extend(update.token_ids)
            self.num_tokens += len(update.token_ids)


def twin_engines(args: EngineArgs) -> list[Engine]:
    """Without speculation and with it. They share one runner, and each has half of its cache."""
    executor = InProcessExecutor(args)
    info = build_engine(args, executor).info
    if info.model.drafter:
        raise SystemExit("The default for this model is its MTP layer, which drafts.py can time.")
    chosen = choose_speculation(args, info.model, info.device, os.environ).args
    sizes, engines = size_memory(chosen, info.model, info.device, os.environ), []
    for side, settings in enumerate((replace(args, speculation=False), chosen)):
        scheduler = build_scheduler(settings, sizes, info)
        for pool in scheduler.cache.pools:
            # Halves that share no page, since the first to touch one pays for it.
            blocks, half = sorted(pool.allocate() for _ in range(pool.num_blocks)), pool.num_blocks // 2
            pool.release(blocks[side * half : (side + 1) * half])
        engines.append(Engine(info, scheduler, executor))
    return engines


def race(engines: list[Engine], requests: Requests) -> list[float]:
    """Returns the seconds that each took."""
    sides = [Side(engine) for engine in engines]
    for number, (prompt, rule, count) in enumerate(requests):
        request = SequenceRequest(number, prompt, replace(rule, seed=random.getrandbits(32)), count)
        for engine in engines:
            engine.add(request)
    while working := [side for side in sides if side.engine.has_work]:
        min(working, key=lambda side: (side.num_tokens, side.num_steps, random.random())).step()
    if sides[0].tokens != sides[1].tokens:
        raise SystemExit("The outputs differ.")
    return [side.seconds for side in sides]


def warm_up(engines: list[Engine], make_requests: Callable[[], Requests]) -> None:
    """It leaves a shared prefix in the cache."""
    race(engines, [(prompt, rule, 2) for prompt, rule, _ in make_requests()[:1]])


def measure(name: str, engines: list[Engine], make_requests: Callable[[], Requests], seconds: float) -> str:
    rounds, before, num_tokens = [], engines[1].stats(), 0
    while len(rounds) < MIN_ROUNDS or np.sum(rounds) < seconds:
        requests = make_requests()
        rounds.append(race(engines, requests))
        num_tokens += sum(count for _, _, count in requests)
    (plain, speculating), after = np.array(rounds).T, engines[1].stats()
    ratio, freedom = plain.sum() / speculating.sum(), len(rounds) - 1
    error = np.std(plain - ratio * speculating, ddof=1) / speculating.mean() / len(rounds) ** 0.5
    margin = error * (1.96 + 2.4 / freedom + 3.5 / freedom**2)  # Student's t, to within 1%.
    rates = f"{num_tokens / plain.sum():.1f} | {num_tokens / speculating.sum():.1f}"
    drafts = f"{after.accepted_tokens - before.accepted_tokens} of {after.draft_tokens - before.draft_tokens}"
    return f"| {name} | {rates} | {ratio:.3f}x ({ratio - margin:.3f}-{ratio + margin:.3f}) | {drafts} |"


def main() -> None:
    names = [name for name in vars(Workloads) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--quantization")
    parser.add_argument("--seconds", type=float, default=20, help="for each workload")
    options = parser.parse_args()

    args = EngineArgs(options.model, quantization=options.quantization)
    engines, workloads = twin_engines(args), Workloads(args)
    print("| output tokens/s | without | with | ratio | drafts accepted |\n|---|---|---|---|---|")
    for name in options.workloads:
        warm_up(engines, getattr(workloads, name))
        print(measure(name, engines, getattr(workloads, name), options.seconds), flush=True)


if __name__ == "__main__":
    main()
