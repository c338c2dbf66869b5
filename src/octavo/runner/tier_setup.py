"""Which tiers a rank has, and the identity under which it may share their entries with other processes.

Leaving something out of the identity would be silently wrong, and putting too much in costs only a miss. So it has
every setting that is not listed here as harmless, and the source of all the code that computes.
"""

import logging
import platform
import re
import sys
from dataclasses import asdict, replace
from functools import cache
from hashlib import sha256
from pathlib import Path

import numpy as np

from octavo.backends.base import Backend, Cache
from octavo.core import host
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo
from octavo.core.errors import SettingError
from octavo.core.memory import GIB, format_bytes
from octavo.core.parallelism import Rank
from octavo.loading.model_spec import ModelSpec
from octavo.runner.stores import VERSION, FolderStore, MemoryStore, Store, open_folder
from octavo.runner.transfers import Transfers

logger = logging.getLogger(__name__)

_HARMLESS = re.compile(
    # Where the files are. The spec tells what they hold.
    r"model|served_model_name|revision|download_dir|hf_token|use_tqdm_on_load|trust_remote_code"
    # What happens before and after the model.
    r"|(skip_)?tokenizer.*|.*generation_config|seed|.*logprobs.*|structured_outputs_config|stream_interval"
    r"|limit_mm_per_prompt|mm_processor_cache_gb|allowed_.*|disable_log_stats|fail_on_environ_validation"
    # When and where a token is computed. The layout and the spec have all that these change of a page.
    r"|max_model_len|max_num_.*|max_(cpu_)?loras|enable_chunked_prefill|.*scheduling.*|enforce_eager|spec.*"
    r"|gpu_memory_utilization|kv_cache_memory_bytes|num_gpu_blocks_override|prefix_cache_dir.*|kv_offloading_size"
    r"|data_parallel_size|distributed_.*|enable_sleep_mode|weight_transfer_config"
)
_COMPUTING_PACKAGES = ("backends", "checkpoint", "core", "loading", "models", "runner")


def check_tiers(args: EngineArgs) -> None:
    """On each rank's machine, before any weight is read."""
    if args.prefix_cache_dir is not None:
        open_folder(args.prefix_cache_dir)
    if args.kv_offloading_size and args.kv_offloading_size * GIB > (total := host.total_memory_bytes()):
        raise SettingError(f"--kv-offloading-size is more than this machine's {format_bytes(total)}; lower it.")


def open_transfers(
    args: EngineArgs, rank: Rank, spec: ModelSpec, backend: Backend, cache: Cache, layout: CacheLayout
) -> Transfers | None:
    """For a runner that has loaded its weights."""
    stores: list[Store] = []
    identity = b""
    if args.kv_offloading_size:
        stores.append(MemoryStore(int(args.kv_offloading_size * GIB) // rank.parallel.num_devices))
    if args.prefix_cache_dir is not None:
        if (weights := spec.identify_weights()) is None:
            logger.warning("No prefixes are kept in --prefix-cache-dir, as no files of the start hold these weights.")
        else:
            stores.append(FolderStore(args.prefix_cache_dir, args.prefix_cache_dir_size))
            identity = _identify(args, rank, weights, backend, layout)
    return Transfers(backend, cache, layout, stores, identity) if stores else None


def _identify(args: EngineArgs, rank: Rank, weights: object, backend: Backend, layout: CacheLayout) -> bytes:
    settings = {name: value for name, value in asdict(args).items() if not _HARMLESS.fullmatch(name)}
    shape = replace(layout, num_blocks=0, slots=replace(layout.slots, count=0))
    arithmetic = _describe_arithmetic(backend.describe()), backend.cache_dtype.name
    return sha256(ascii((VERSION, _digest_source(), settings, weights, rank, shape, arithmetic)).encode()).digest()


def _describe_arithmetic(device: DeviceInfo) -> tuple[object, ...]:
    kernels = re.sub(r"\d+ threads?", "", device.kernels)
    torch = sys.modules["torch"].__version__ if device.is_gpu else None
    return device.backend, device.name, kernels, torch, np.__version__, platform.machine(), platform.libc_ver()


@cache
def _digest_source() -> bytes:
    digest, root = sha256(), Path(__file__).parent.parent
    for package in _COMPUTING_PACKAGES:
        for path in sorted((root / package).rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.read_bytes())
    return digest.digest()
