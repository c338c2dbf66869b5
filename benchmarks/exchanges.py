"""The microseconds that splitting adds on one machine: to each sum between ranks, and to each step.

    python exchanges.py [RANKS [WIDTH]]

A step of a model with L layers has 2 L + 1 sums, each of one row of WIDTH values for each token. Needs Linux.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from octavo.backends.cpu.exchange import SharedMemoryCollectives
from octavo.core import host
from octavo.core.engine_args import EngineArgs
from octavo.core.parallelism import Parallelism
from octavo.core.plan import SamplingRule
from octavo.core.processors import shares_of_machine
from octavo.core.sequence import SequenceRequest
from octavo.engine.startup import start_engine

REPEATS = 200
ROWS = (1, 16, 256)
SEQUENCES = (1, 16)
PROMPT = [1] * 4000
TRIVIAL_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8192,
}


def median_microseconds(action: Callable[[], object]) -> int:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return round(median(times) * 1e6)


def time_sums(memory: int, num_ranks: int, width: int) -> None:
    for rank, processors in zip(Parallelism(num_ranks).ranks(), shares_of_machine(num_ranks), strict=True):
        if os.fork() == 0:
            host.bind_to(processors)
            collectives = SharedMemoryCollectives(memory, rank)
            collectives.join()
            for rows in ROWS:
                taken = median_microseconds(partial(collectives.sum, np.zeros((rows, width), np.float32)))
                if rank.index == 0:
                    print(f"a sum of {rows} x {width} values between {num_ranks} ranks: {taken} us", flush=True)
            os._exit(0)
    for _ in range(num_ranks):
        os.wait()


def time_steps(folder: str) -> None:
    Path(folder, "config.json").write_text(json.dumps(TRIVIAL_MODEL))
    for executor in ("uni", "mp"):
        args = EngineArgs(folder, load_format="dummy", speculation=False, distributed_executor_backend=executor)
        with closing(start_engine(args)) as engine:
            for count in SEQUENCES:
                for index in range(count):
                    engine.add(SequenceRequest(index, PROMPT, SamplingRule(), 4000))
                while len(engine.step()) < count:
                    pass
                print(f"a step of {count} sequences of 4,000 tokens, {executor}: {median_microseconds(engine.step)} us")
                for index in range(count):
                    engine.abort(index)


def main(num_ranks: int = 2, width: int = 2048) -> None:
    os.environ["OCTAVO_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, host.file_for_children("ranks") as (memory, _):
        time_sums(memory, num_ranks, width)
        time_steps(folder)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
