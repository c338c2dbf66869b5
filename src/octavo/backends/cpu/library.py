"""Chooses a variant of the kernels for this processor, loads it, and owns its threads."""

import ctypes
import logging
import os
import weakref
from collections.abc import Sequence
from ctypes import Structure, addressof, c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import TypeAlias

from octavo.backends.cpu import abi, build
from octavo.core.errors import StartupError
from octavo.core.host import usable_cores
from octavo.core.processors import threads_by_node

logger = logging.getLogger(__name__)

MAX_THREADS = 1024

Call: TypeAlias = tuple[str, Structure]
"""An op's name in octavo.h, less its prefix, and its arguments."""


class Library:
    """One build of the kernels, with a pool of threads. Calls release the GIL."""

    def __init__(self, variant: build.Variant, threads: int, path: Path | None = None) -> None:
        self.variant = variant
        self.threads = threads
        self._native = native = _open(variant, path)
        native.octavo_pool_create.restype = c_void_p
        native.octavo_pool_destroy.argtypes = [c_void_p]
        native.octavo_pool_bind.argtypes = [c_void_p, c_int32, c_int32, c_void_p, c_int32]
        native.octavo_run.argtypes = [c_void_p, c_void_p, c_int32]
        native.octavo_matrix_bytes.restype = c_int64
        native.octavo_has_tiles.restype = ctypes.c_bool
        self.has_tiles: bool = native.octavo_has_tiles()
        self._pool = native.octavo_pool_create(threads)
        if not self._pool:
            raise StartupError(f"The system refused to start {threads} threads; set OCTAVO_NUM_THREADS lower.")
        self._destroy = weakref.finalize(self, native.octavo_pool_destroy, self._pool)
        self._destroy.atexit = False  # a daemon thread may still be in a step
        self._bind_to_nodes()

    def close(self) -> None:
        self._destroy()

    def share_cores(self) -> None:
        """From now on, all the libraries of this process take turns at the cores: see kernels/turns.h."""
        self._native.octavo_share_cores()

    def matrix_bytes(self, matrix: abi.Matrix) -> int:
        return int(self._native.octavo_matrix_bytes(ctypes.byref(matrix)))

    def link(self, calls: Sequence[Call]) -> "ctypes.Array[abi.Call]":
        """A table for `run`. It only points at the arguments, so the caller keeps them alive."""
        table = (abi.Call * len(calls))()
        for entry, (name, arguments) in zip(table, calls, strict=True):
            entry.op = c_void_p.from_buffer(getattr(self._native, f"octavo_{name}")).value
            entry.arguments = addressof(arguments)
        return table

    def run(self, table: "ctypes.Array[abi.Call]") -> None:
        assert self._destroy.alive, "the back end is closed"
        if self._native.octavo_run(self._pool, table, len(table)):
            raise MemoryError("The CPU kernels found no memory for their scratch space.")

    def call(self, name: str, arguments: Structure) -> None:
        self.run(self.link([(name, arguments)]))

    def _bind_to_nodes(self) -> None:
        """Weights follow, as a page goes to the node of the thread that packs it: see kernels/pool.c."""
        for threads, node in threads_by_node(self.threads):
            processors = (c_int32 * len(node))(*node)
            if error := self._native.octavo_pool_bind(self._pool, threads.start, threads.stop, processors, len(node)):
                logger.warning(
                    "Threads could not be bound to NUMA nodes (%s), so steps are slower.", os.strerror(error)
                )
                return


def load_library() -> Library:
    """The fastest variant, or the one that OCTAVO_CPU_KERNELS names, on OCTAVO_NUM_THREADS or all usable cores."""
    supported = {variant.name: variant for variant in supported_variants()}
    name = os.environ.get("OCTAVO_CPU_KERNELS") or next(iter(supported))
    if name not in supported:
        raise StartupError(f"OCTAVO_CPU_KERNELS is {name!r}, but this CPU runs only {', '.join(supported)}; pick one.")
    threads = os.environ.get("OCTAVO_NUM_THREADS") or str(min(usable_cores(), MAX_THREADS))
    if not (threads.isdecimal() and 1 <= int(threads) <= MAX_THREADS):
        raise StartupError(f"OCTAVO_NUM_THREADS is {threads!r}; set it to a whole number from 1 to {MAX_THREADS}.")
    return Library(supported[name], int(threads))


def supported_variants() -> list[build.Variant]:
    baseline = _open(build.BASELINE)
    return [variant for variant in build.variants() if baseline.octavo_supports(c_char_p(variant.name.encode()))]


def _open(variant: build.Variant, path: Path | None = None) -> ctypes.CDLL:
    if path is None and not (build.LIBRARIES / build.library_name(variant)).exists():
        logger.info("Compiling the %s kernels, once for this version of their source", variant.name)
    try:
        return ctypes.CDLL(str(path or build.ensure_library(variant)))
    except (build.BuildError, OSError) as error:
        raise StartupError(
            f"The CPU kernels are unusable: {error}; reinstall Octavo with a C compiler at hand, "
            "or use --backend portable."
        ) from error
