"""One thread's time in the CPU's attention op, for each type of cache.

    python attention.py [--shape HEADS KV_HEADS HEAD_DIM] [--types float16 int16 int8 fp8]

The default shape is SmolLM2-360M's. Calls go round many layers, so that the cache comes from memory, as in a model.
Each figure is the least, over the rounds, of a call's mean CPU time.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octavo.backends.base import AttentionLayer, Batch
from octavo.backends.cache_formats import CACHE_DTYPES, HeadCoding
from octavo.backends.cpu.backend import CpuBackend
from octavo.backends.cpu.library import Library, supported_variants
from octavo.core.cache_layout import LayerState, lay_out_cache

BLOCK_SIZE, ROUNDS = 32, 7


class Workload(NamedTuple):
    layers: int
    sequences: int
    context: int
    new_tokens: int
    shared_tokens: int = 0


WORKLOADS = {
    "prefill 1024": Workload(1, 1, 1024, 1024),
    "128 more at 4096": Workload(1, 1, 4096, 128),
    "decode at 4096": Workload(32, 1, 4096, 1),
    "16 decode at 100": Workload(32, 16, 100, 1),
    "8 share 768 of 864": Workload(32, 8, 864, 1, 768),
    "8 share 7680 of 7808": Workload(4, 8, 7808, 1, 7680),
    "8 decode at 7808": Workload(4, 8, 7808, 1),
}


def prepare(backend: CpuBackend, shape: list[int], load: Workload) -> Callable[[], float]:
    """Fills a cache, and returns a function that times one round."""
    heads, kv_heads, dim = shape
    state = LayerState(HeadCoding(dim).entry_bytes(backend.cache_dtype, 2 * kv_heads * dim))
    tables = np.arange(load.sequences * -(-load.context // BLOCK_SIZE), dtype=np.int32).reshape(load.sequences, -1)
    tables[:, : load.shared_tokens // BLOCK_SIZE] = tables[0, : load.shared_tokens // BLOCK_SIZE]
    layout = lay_out_cache([state] * load.layers, BLOCK_SIZE, tables.size)
    cache, rope = backend.allocate_cache(layout), backend.load_rope(np.ones(dim // 2, np.float32), 1)
    rng = np.random.default_rng(0)

    def step(positions: range, tables: np.ndarray, layers: int) -> Callable[[], float]:
        places = np.tile(positions, len(tables)).astype(np.int32)
        starts = np.arange(len(tables) + 1, dtype=np.int32) * len(positions)
        batch = backend.upload(Batch(places, places, starts, tables[None], places[:0]))
        rows = rng.standard_normal((len(places), (heads + 2 * kv_heads) * dim), np.float32)

        def run() -> float:
            seconds = 0.0
            for index in range(layers):
                qkv, start = backend.from_host(rows), time.thread_time()
                backend.attention(qkv, AttentionLayer(index, heads, kv_heads, dim, dim**-0.5, rope), cache, batch)
                seconds += time.thread_time() - start
            return seconds / layers

        return run

    step(range(BLOCK_SIZE), tables[:1], load.layers)()
    pages = cache.data[: tables.size * layout.page_bytes].reshape(tables.size, -1)
    pages[1:] = pages[0].copy()
    return step(range(load.context - load.new_tokens, load.context), tables, load.layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[15, 5, 64])
    parser.add_argument("--types", nargs="+", default=["float16", "int16", "int8", "fp8"])
    args = parser.parse_args()
    library = Library(supported_variants()[0], threads=1)
    dtypes = [CACHE_DTYPES.get(name, name) for name in args.types]
    backends = [CpuBackend(exact=False, library=library, cache_dtype=np.dtype(dtype)) for dtype in dtypes]
    print(f"{library.variant.name + ', microseconds':24}", *(f"{name:>9}" for name in args.types))
    for name, load in WORKLOADS.items():
        runs = [prepare(backend, args.shape, load) for backend in backends]
        seconds = np.min([[run() for run in runs] for _ in range(ROUNDS)], axis=0)
        print(f"{name:24}", *(f"{1e6 * value:9.0f}" for value in seconds))


if __name__ == "__main__":
    main()
