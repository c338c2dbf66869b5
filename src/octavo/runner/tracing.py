"""Lists the GPU kernels that a model needs, by a profiling run on the meta device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from octavo.backends.base import Buffer
from octavo.backends.gpu.opening import activation_type
from octavo.backends.gpu.runtime.cards import Target
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.runtime.specialisation import Specialisation
from octavo.backends.gpu.tracing_backend import TracingBackend
from octavo.core.cache_layout import lay_out_cache
from octavo.core.engine_args import EngineArgs
from octavo.core.memory import LARGE_GPU_BUDGET, MAX_COUNT, sequence_limit
from octavo.core.slot_budget import slots_for
from octavo.loading.pooling_spec import open_model_spec
from octavo.runner.runner import Runner


@dataclass
class _Unconnected:
    size: int
    most_rows: int | None = None
    replays: bool = False

    def sum(self, buffer: Buffer) -> None:
        """Tensors without values need no exchange."""

    def gather(self, part: Buffer, out: Buffer) -> None:
        """Likewise."""

    send = receive = sum

    def all_to_all(self, *buffers_and_counts: object) -> None:
        """Likewise."""

    def stand_in_with(self, answer: object) -> None:
        """No other replica asks."""

    @contextmanager
    def round(self, number: int, num_rows: int, *, can_replay: bool = False) -> Iterator[None]:
        self.most_rows = num_rows
        yield
        self.most_rows = None


def list_kernels(args: EngineArgs, target: Target) -> list[Specialisation]:
    """Those of each stage's first rank. It reads no weight."""
    gpu = Gpu(target, torch.device("meta"), activation_type(args, open_model_spec(args).config.dtype))
    for rank in args.parallelism.ranks()[:: args.tensor_parallel_size]:
        backend = TracingBackend.for_settings(gpu, args)
        peers = _Unconnected(max(rank.parallel.tensor, rank.parallel.replicas))
        runner = Runner(replace(args, enforce_eager=True), backend, rank=rank, collectives=peers)
        model = runner.model_info
        max_tokens = args.max_num_batched_tokens or LARGE_GPU_BUDGET
        context = args.max_model_len if args.max_model_len and args.max_model_len > 0 else model.max_context
        runner.profile(
            replace(lay_out_cache(model.states, args.block_size), slots=slots_for(args, model, count=1)),
            max_tokens=max_tokens + model.max_overrun,
            max_sequences=min(sequence_limit(args, runner.device_info), max_tokens),
            max_context=min(context, MAX_COUNT),
        )
        runner.close()
    return list(gpu.traced)
