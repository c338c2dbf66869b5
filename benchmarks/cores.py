"""Whether a step of an 8B model would keep many cores busy, by simulation.

    python cores.py [--cores 64] [--quantization int4] [--hop-ns 100] [--jobs]

The real engine runs Llama 3.1 8B's shape on one thread, with random weights, while its ops divide their work as for
CORES threads. Every item of work is timed, and all that lies between jobs, Python included. Two layers are run, and the
second is repeated. Those times are then replayed on CORES simulated threads, which claim, steal and report items as
kernels/pool.c does, and pay HOP_NS for each cache line that this moves between cores.

Each core keeps the speed that one has alone. A real machine's memory gives it less, so that decoding takes longer and
the idle share is smaller. Moving activations between cores is not charged. Needs Linux.
"""

import argparse
import ctypes
import heapq
import json
import os
import shlex
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from unittest import mock

import numpy as np

from octavo.backends.cpu import backend, build
from octavo.backends.cpu.library import Library, supported_variants
from octavo.core.engine_args import EngineArgs
from octavo.core.plan import SamplingRule
from octavo.core.sequence import SequenceRequest
from octavo.engine.startup import start_engine

LAYERS = 32
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
PROMPT_TOKENS = 512
REPEATS = 5
"""Each time is the least of so many, which leaves out other programs."""
LINES_IN_FLIGHT = 8


@dataclass
class Job:
    op: str
    serial_ns: int
    """What the calling thread did alone before it."""
    items_ns: np.ndarray


class TracedLibrary(Library):
    def __init__(self, folder: str, cores: int) -> None:
        variant, path = supported_variants()[0], Path(folder, "traced.so")
        tracer = [str(Path(__file__).with_name("traced_pool.c")), "-Wl,--wrap=pool_for,--wrap=pool_threads"]
        build.compile_library(
            variant, path, [*shlex.split(os.environ.get("CC") or "cc"), f"-I{build.SOURCES}", *tracer]
        )
        super().__init__(variant, os.cpu_count(), path)
        self._cores = cores
        self._names = {0: "Python"}
        self._native.trace_into.restype = ctypes.c_void_p
        self._native.trace_into.argtypes = [ctypes.c_void_p, ctypes.c_int]
        self._native.traced_run.argtypes = self._native.octavo_run.argtypes
        self._native.octavo_run = self._native.traced_run
        self._native.trace_into(None, self.threads)

    def link(self, calls):
        table = super().link(calls)
        self._names |= {entry.op: name for entry, (name, _) in zip(table, calls, strict=True)}
        return table

    def trace(self, step: Callable[[], object]) -> list[Job]:
        records = np.ones(1 << 20, np.int64)
        self._native.trace_into(records.ctypes.data, self._cores)
        step()
        self.run(self.link([]))
        end = (self._native.trace_into(None, self.threads) - records.ctypes.data) // records.itemsize
        jobs, at = [], 0
        while at < end:
            op, serial_ns, items = records[at : at + 3]
            jobs.append(Job(self._names[op], serial_ns, records[at + 3 : at + 3 + items].copy()))
            at += 3 + items
        return jobs


def measure(library: TracedLibrary, step: Callable[[], object]) -> list[Job]:
    jobs = [
        Job(alike[0].op, min(job.serial_ns for job in alike), np.min([job.items_ns for job in alike], axis=0))
        for alike in zip(*(library.trace(step) for _ in range(REPEATS)), strict=True)
    ]
    first, second = (at for at in range(1, len(jobs)) if jobs[at].op == "attend" != jobs[at - 1].op)
    return jobs[:first] + jobs[first:second] * (LAYERS - 1) + jobs[second:]


def simulate(items_ns: np.ndarray, threads: int, hop_ns: float) -> float:
    """How long `pool_for` takes."""
    if len(items_ns) <= 1:
        return items_ns.sum()
    ends = [len(items_ns) * thread // threads for thread in range(threads + 1)]
    shares = [deque(items_ns[start:end]) for start, end in pairwise(ends)]
    sweep_ns = threads * hop_ns / LINES_IN_FLIGHT  # for the caller to write all shares, and again to read all reports
    # Each is a time, a thread, and how many shares it has passed. A worker first fetches the job and its share.
    events = [(sweep_ns + 2 * hop_ns * (thread > 0), thread, 0) for thread in range(threads)]
    finished = 0.0
    while any(shares):
        now, thread, passed = heapq.heappop(events)
        if share := shares[(thread + passed) % threads]:
            now += share.pop() + hop_ns if passed else share.popleft()
            finished = max(finished, now)
        else:
            now, passed = now + hop_ns, passed + 1
        heapq.heappush(events, (now, thread, passed))
    return finished + hop_ns + sweep_ns


def report(name: str, jobs: list[Job], cores: int, hop_ns: float, lists_jobs: bool) -> None:
    spans = {key: simulate(job.items_ns, cores, hop_ns) for key, job in {id(job): job for job in jobs}.items()}
    wall = sum(job.serial_ns + spans[id(job)] for job in jobs)
    work = sum(job.serial_ns + job.items_ns.sum() for job in jobs)
    serial = sum(job.serial_ns + job.items_ns.sum() * (len(job.items_ns) == 1) for job in jobs)
    shared = [job.items_ns for job in jobs if len(job.items_ns) > 1]
    smallest, largest = min(map(np.median, shared)) / 1e3, max(map(np.max, shared)) / 1e3
    print(
        f"| {name} | {len(shared)} | {smallest:.1f} to {largest:.0f} | {work / 1e6:.0f} | {wall / 1e6:.1f} "
        f"| {serial / wall:.0%} | {work / cores / wall:.0%} |"
    )
    idle = defaultdict(float)
    for job in jobs * lists_jobs:
        spent = job.serial_ns + spans[id(job)]
        idle[job.op, len(job.items_ns)] += (spent - (job.serial_ns + job.items_ns.sum()) / cores) / wall
    for (op, items), share in sorted(idle.items(), key=lambda pair: -pair[1])[:12]:
        print(f"    {share:5.1%} of the cores' time is idle in {op}, in jobs of {items} items")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cores", type=int, default=64)
    parser.add_argument("--quantization")
    parser.add_argument("--hop-ns", type=float, default=100)
    parser.add_argument("--jobs", action="store_true", help="list where cores are idle")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        library = TracedLibrary(folder, args.cores)
        settings = {"quantization": args.quantization, "max_num_batched_tokens": PROMPT_TOKENS, "speculation": False}
        with mock.patch.object(backend, "load_library", lambda: library):
            engine = start_engine(EngineArgs(folder, load_format="dummy", **settings))
    numbers, rule = count(1), SamplingRule(temperature=0.8, top_k=40, top_p=0.95)

    def prefill() -> None:
        engine.add(SequenceRequest(number := next(numbers), [number] * PROMPT_TOKENS, rule, 1))
        engine.step()

    print("| Step | Barriers | Items, µs | One core, ms | All cores, ms | On one thread | Busy |\n" + "|---" * 7 + "|")
    with closing(engine):
        report(f"A prompt of {PROMPT_TOKENS}", measure(library, prefill), args.cores, args.hop_ns, args.jobs)
        for running, wanted in pairwise((0, 1, 16, 64)):
            for _ in range(wanted - running):
                engine.add(SequenceRequest(next(numbers), [1] * (2 * PROMPT_TOKENS + 1), rule, 200))
            while len(engine.step()) < wanted:
                pass
            report(f"{wanted} decoding", measure(library, engine.step), args.cores, args.hop_ns, args.jobs)


if __name__ == "__main__":
    main()
