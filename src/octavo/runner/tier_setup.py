"""Which tiers a rank has, and the identity under which it may share their entries with other processes.

Leaving something out of the identity would be silently wrong, and putting too much in costs only a miss. So it has
every setting that is not listed here as harmless, and all of Octavo's source.
"""

import logging
import platform
import re
from dataclasses import asdict, replace
from hashlib import sha256
from importlib import import_module

from octavo.backends.base import Backend, Cache
from octavo.core import host
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo
from octavo.core.errors import SettingError
from octavo.core.memory import GIB, format_bytes
from octavo.core.parallelism import Rank
from octavo.core.source_digest import digest_source
from octavo.loading.model_spec import ModelSpec
from octavo.runner.stores import VERSION, FolderStore, MemoryStore, Store, check_folder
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


def check_tiers(args: EngineArgs) -> None:
    """On each rank's machine, before any weight is read."""
    if args.prefix_cache_dir is not None:
        check_folder(args.prefix_cache_dir)
    replicas = 1 if args.distributed_executor_backend == "ray" else args.data_parallel_size
    if args.kv_offloading_size and replicas * args.kv_offloading_size * GIB > (total := host.total_memory_bytes()):
        each = f" for each of {replicas} replicas" * (replicas > 1)
        raise SettingError(f"--kv-offloading-size{each} is more than this machine's {format_bytes(total)}; lower it.")


def open_transfers(
    args: EngineArgs, rank: Rank, spec: ModelSpec, backend: Backend, cache: Cache, layout: CacheLayout
) -> Transfers | None:
    """For a runner that has loaded its weights. It refuses nothing, since a server calls it again as it wakes."""
    stores: list[Store] = []
    identity = b""
    if args.kv_offloading_size:
        stores.append(MemoryStore(int(args.kv_offloading_size * GIB) // rank.parallel.num_devices))
    if args.prefix_cache_dir is not None:
        if (weights := spec.identify_weights()) is None:
            logger.warning("No prefixes are kept in --prefix-cache-dir, as no files of the start hold these weights.")
        else:
            identity = _identify(args, rank, weights, backend, layout)
            stores.append(FolderStore(args.prefix_cache_dir, args.prefix_cache_dir_size))
    return Transfers(backend, cache, layout, stores, identity) if stores else None


def _identify(args: EngineArgs, rank: Rank, weights: object, backend: Backend, layout: CacheLayout) -> bytes:
    settings = {name: value for name, value in asdict(args).items() if not _HARMLESS.fullmatch(name)}
    shape = replace(layout, num_blocks=0, slots=replace(layout.slots, count=0))
    arithmetic = _describe_arithmetic(backend.describe()), backend.cache_dtype.name
    return sha256(ascii((VERSION, digest_source(), settings, weights, rank, shape, arithmetic)).encode()).digest()


def _describe_arithmetic(device: DeviceInfo) -> tuple[object, ...]:
    kernels = re.sub(r"\d+ threads?", "", device.kernels)
    libraries = ["numpy", *(("torch", "triton") if device.is_gpu else ())]
    versions = [str(import_module(name).__version__) for name in libraries]
    return device.backend, device.name, kernels, versions, platform.machine(), platform.libc_ver()
