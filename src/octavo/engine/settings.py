"""Checks on the settings that need no knowledge of the model, so that they can run before anything is downloaded."""

import math
import os
from typing import Literal, NoReturn, get_args, get_origin, get_type_hints

from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError
from octavo.core.memory import MAX_COUNT
from octavo.core.new_weights import WeightTransferConfig
from octavo.core.pooling_params import PoolerConfig
from octavo.core.structured_outputs import StructuredOutputsConfig

MAX_RANKS = 1024
_WHOLE_NUMBERS = {
    "block_size": range(1, MAX_COUNT + 1),
    "data_parallel_size": range(1, MAX_RANKS + 1),
    "distributed_timeout_seconds": range(1, 86_401),
    "kv_cache_memory_bytes": range(1, 2**63),
    "max_cpu_loras": range(1, MAX_COUNT + 1),
    "max_logprobs": range(-1, MAX_COUNT + 1),
    "max_lora_rank": range(1, 513),
    "max_loras": range(1, MAX_COUNT + 1),
    "max_model_len": range(1, MAX_COUNT + 1),
    "max_num_batched_tokens": range(1, MAX_COUNT + 1),
    "max_num_seqs": range(1, MAX_COUNT + 1),
    "num_gpu_blocks_override": range(1, MAX_COUNT + 1),
    "pipeline_parallel_size": range(1, MAX_RANKS + 1),
    "prefix_cache_dir_size": range(1, 2**63),
    "seed": range(-(2**63), 2**64),
    "stream_interval": range(1, MAX_COUNT + 1),
    "tensor_parallel_size": range(1, MAX_RANKS + 1),
}


def check_settings(args: EngineArgs) -> None:
    for name, hint in get_type_hints(EngineArgs).items():
        value = getattr(args, name)
        if (value is None and type(None) in get_args(hint)) or (name == "max_model_len" and value == -1):
            continue
        choices = get_args(hint)[0] if get_args(hint)[1:] == (type(None),) else hint
        if get_origin(choices) is Literal and value not in get_args(choices):
            _refuse(name, value, "one of " + ", ".join(map(str, get_args(choices))))
        if hint is bool and value not in (True, False):
            _refuse(name, value, "True or False")
        if (allowed := _WHOLE_NUMBERS.get(name)) and not (type(value) is int and value in allowed):
            _refuse(name, value, f"a whole number from {allowed.start} to {allowed.stop - 1}")

    StructuredOutputsConfig.read(args.structured_outputs_config)
    PoolerConfig.read(args.pooler_config)
    WeightTransferConfig.read(args.weight_transfer_config)
    if args.drafting and not args.speculation:  # Reading it checks it.
        raise SettingError("--no-speculation and --speculative-config disagree; remove one of them.")
    _check_tiers(args)
    share = args.gpu_memory_utilization
    if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
        _refuse("gpu_memory_utilization", share, "above 0 and at most 1")
    if args.distributed_executor_backend == "uni" and args.num_ranks > 1:
        _refuse("distributed_executor_backend", "uni", "mp or ray for more than one rank")
    if args.distributed_executor_backend == "external_launcher" and args.num_ranks > 1:
        raise SettingError(
            "Under --distributed-executor-backend external_launcher each launched process holds the whole model, so "
            "the parallel sizes must be 1; to split the model, train against `octavo serve`."
        )
    if args.num_ranks > MAX_RANKS:
        raise SettingError(f"These flags ask for {args.num_ranks} ranks, but the most is {MAX_RANKS}: lower the sizes.")


def _check_tiers(args: EngineArgs) -> None:
    folder, gib = args.prefix_cache_dir, args.kv_offloading_size
    if folder is not None and not (folder and isinstance(folder, str | os.PathLike)):
        _refuse("prefix_cache_dir", folder, "a folder")
    if gib is not None and not (type(gib) in (int, float) and 0 <= gib < math.inf):
        _refuse("kv_offloading_size", gib, "a number of GiB, 0 or more")
    if args.has_tiers and not args.enable_prefix_caching:
        raise SettingError("--prefix-cache-dir and --kv-offloading-size keep prefixes; leave prefix caching on.")


def _refuse(name: str, value: object, expected: str) -> NoReturn:
    raise SettingError(f"--{name.replace('_', '-')} must be {expected}, not {value!r}.")
