"""The host's share of a GPU's decoding step, with a stand-in for the card. It needs torch and Triton, and no GPU.

    python benchmarks/host_step.py [--users 256] [--contexts 128 1000 4000] [--profile]

Every user streams, with top-p and three penalties, from a vocabulary of Qwen's size. The engine runs in its own
process, through the whole gpu back end: the plan, the batch and its copies, the sampler, the stops and the report to
the front. The stand-in launches no kernel and replays no graph, draws tokens at random, and takes 10 ms for a step.
So the figures leave out the driver's and Triton's own time for the replay and for the launches, which it counts.

"engine" is the CPU time of that process for each step, less its wait for the card. "front" is that of this one, which
detokenises and builds the outputs on another core, and which no step waits for.
"""

import argparse
import asyncio
import cProfile
import functools
import gc
import itertools
import json
import os
import pstats
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from octavo.api.engine_process import front, program
from octavo.engine.engine import Engine

VOCABULARY = 151936
STEP_SECONDS = 0.010
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1 << 17,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


class StepTimer:
    """In the engine's process: the CPU time from the start of one step to the next, while all the users decode."""

    def __init__(self):
        self.users, self.seconds, self.profile, self._start = 0, [], None, None
        self.launches = self.launches_a_step = 0

    def begin(self, users, profiles):
        self.users, self.seconds, self.profile = users, [], cProfile.Profile() if profiles else None

    def before_step(self, engine):
        now, is_decoding = time.process_time(), engine.last_step.num_tokens == engine.stats().num_running == self.users
        if is_decoding and self._start is not None:
            self.seconds.append(now - self._start)
            self.launches_a_step = self.launches
        self.launches = 0
        if self.profile:
            (self.profile.enable if is_decoding else self.profile.disable)()
        self._start = time.process_time() if is_decoding else None

    def wait_for_card(self):
        """CUDA spins, so the core is not given away. That time is left out."""
        start, deadline = time.process_time(), time.perf_counter() + STEP_SECONDS
        while time.perf_counter() < deadline:
            pass
        if self._start is not None:
            self._start += time.process_time() - start

    def end(self):
        if self.profile:
            pstats.Stats(self.profile).sort_stats("tottime").print_stats(40)
            sys.stdout.flush()
        return self.seconds, self.launches_a_step


TIMER = StepTimer()
Engine.begin_timing = lambda engine, *settings: TIMER.begin(*settings)
Engine.end_timing = lambda engine: TIMER.end()


def install_stand_in():
    import numpy as np
    import torch

    from octavo.backends.gpu.backend import GpuBackend
    from octavo.backends.gpu.runtime.batch import Download
    from octavo.backends.gpu.runtime.cards import TARGETS
    from octavo.backends.gpu.runtime.device import Gpu
    from octavo.backends.gpu.runtime.graphs import CapturedStep
    from octavo.runner import runner

    step, wait = Engine.step_compactly, Download.wait
    draws = itertools.cycle(np.random.default_rng(0).integers(VOCABULARY, size=(997, 4096), dtype=np.int32))
    kept_tensor = functools.cache(lambda shape, dtype: torch.empty(shape, dtype=dtype))

    class StandInCard(Gpu):
        """Like torch on a card, it keeps large tensors ready, where the C library would map them anew each time."""

        def empty(self, *shape, dtype=None):
            return (
                kept_tensor(shape, dtype or self.dtype) if VOCABULARY in shape else super().empty(*shape, dtype=dtype)
            )

        def launch(self, *call, **keywords):
            TIMER.launches += 1

    class StandIn(GpuBackend):
        def queue_tokens(self, parts):
            for part in parts:
                part.numpy()[:] = next(draws)[: len(part)]
            return super().queue_tokens(parts)

    def product(*factors, out=None):
        TIMER.launches += 1
        return torch.empty(len(factors[-2]), factors[-1].shape[1]) if out is None else out

    def replayer(captured, recorder, batch):
        hidden = torch.zeros(len(batch.output_rows), MODEL["hidden_size"])
        return lambda: hidden

    torch.set_num_threads(1)
    torch.mm = torch.addmm = product
    CapturedStep._replayer = replayer
    Download.wait = lambda download: TIMER.wait_for_card() or wait(download)
    Engine.step_compactly = lambda engine, tokens: TIMER.before_step(engine) or step(engine, tokens)
    runner.profiling_steps = lambda *_: ()
    runner.create_backend = lambda *_: StandIn(StandInCard(TARGETS["sm_90"], torch.device("cpu"), torch.float32))


def keep_to_processors(part):
    """A card's host has cores to spare. On a small machine, Linux would often wake the front on the engine's core."""
    if hasattr(os, "sched_setaffinity") and (chosen := sorted(os.sched_getaffinity(0))[part]):
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), chosen)


def write_model(folder):
    from tokenizers import Tokenizer, models

    Path(folder, "config.json").write_text(json.dumps(MODEL))
    words = {f"w{index}": index for index in range(VOCABULARY)}
    Tokenizer(models.WordLevel(words, "w0")).save(f"{folder}/tokenizer.json")


async def measure(llm, users, context, steps, profiles):
    """The engine's seconds for each step, its launches in one, and the front's seconds on average."""
    from octavo import SamplingParams
    from octavo.sampling_params import RequestOutputKind

    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
    params = SamplingParams(top_p=0.9, max_tokens=None, output_kind=RequestOutputKind.DELTA, **penalties)
    started, counts = asyncio.Semaphore(0), [0] * users

    async def stream(user):
        # Lengths differ, so that sequences take new blocks in different steps.
        prompt = random.choices(range(VOCABULARY), k=context + user % 32)
        async for output in llm.generate(prompt, params, f"{context}-{user}"):
            if not counts[user]:
                started.release()
            counts[user] += len(output.outputs[0].token_ids)

    async def ask(question):
        return await asyncio.wrap_future(llm._replicas.ask(question, lambda answers: answers[0]))

    streams = [asyncio.create_task(stream(user)) for user in range(users)]
    for _ in streams:
        await started.acquire()
    await ask(lambda engine: engine.begin_timing(users, profiles))
    first, start = counts[0], time.process_time()
    while counts[0] < first + steps:
        await asyncio.sleep(0.05)
    front_seconds = (time.process_time() - start) / (counts[0] - first)
    seconds, launches = await ask(lambda engine: engine.end_timing())
    for task in streams:
        task.cancel()
    await asyncio.wait(streams)
    return seconds, launches, front_seconds


def main():
    from octavo import AsyncLLM, EngineArgs

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 1000, 4000])
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3, help="the contexts take turns, as a machine's speed drifts")
    parser.add_argument("--profile", action="store_true", help="list the functions that take the engine's time")
    args = parser.parse_args()
    os.environ[front.SWITCH] = "1"
    front.PROGRAM = Path(__file__).stem
    length = max(args.contexts) * 5 // 4 + 4 * args.steps + 64
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        sizes = {"max_model_len": length, "num_gpu_blocks_override": args.users * (length // 32 + 1)}
        limits = {"max_num_seqs": args.users, "max_num_batched_tokens": 8192}
        llm = AsyncLLM(EngineArgs(folder, load_format="dummy", **sizes, **limits))
        keep_to_processors(slice(None, -1))
        gc.freeze()  # As a server does.
        runs = {context: [] for context in args.contexts}
        for context in args.contexts * args.rounds:
            runs[context].append(asyncio.run(measure(llm, args.users, context, args.steps, args.profile)))
        llm.shutdown()
    print(f"Milliseconds a step, for {args.users} users")
    print(f"{'context':>8}{'engine, median':>16}{'mean':>8}{'first decile':>14}{'front':>8}{'launches untimed':>18}")
    for context, found in runs.items():
        rounds, launches, fronts = zip(*found, strict=True)
        times = [1e3 * seconds for one in rounds for seconds in one]
        engine = f"{statistics.median(times):16.2f}{statistics.mean(times):8.2f}"
        engine += f"{statistics.quantiles(times, n=10)[0]:14.2f}"
        print(f"{context:8}{engine}{1e3 * statistics.mean(fronts):8.2f}{max(launches):18}")


if __name__ == "__main__":
    if __spec__ is None:
        main()
    else:  # The front has started this module as the engine's program.
        keep_to_processors(slice(-1, None))
        install_stand_in()
        program.main(*map(int, sys.argv[1:]))
