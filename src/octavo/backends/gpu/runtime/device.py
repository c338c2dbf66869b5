"""The device as kernels' wrappers see it: where tensors live, and `launch`, through which every kernel starts.

Rules for every op, so that a step can be captured in a graph, or traced without a card:

- It reads no device value on the host. Shapes, grids and Python's branches follow from shapes alone.
- An array is a matrix whose columns are adjacent; its rows may be apart. It has the activations' type unless the op
  that made it says otherwise, and kernels compute in float32 whatever they load.
- A number that changes with the batch is named in `do_not_specialize`, so one binary serves every batch.
- An offset into a weight, the cache or a whole batch's activations can pass 2**31, and is an int64.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.backends.gpu.runtime.cards import Target
from octavo.backends.gpu.runtime.specialisation import Specialisation, specialise

_PROGRAMS_PER_UNIT = 8
_PRETENDED_BYTES = 4 << 30


@dataclass
class Gpu:
    target: Target
    device: torch.device
    """cuda for a card of either maker, cpu under Triton's interpreter, and meta while kernels are being listed."""
    dtype: torch.dtype
    """The activations' type. Under the interpreter it is never bfloat16, which that gets wrong."""
    batch_invariant: bool = False
    max_adapters: int = 0
    max_lora_rank: int = 0
    """With `max_adapters`, it sizes the adapters' tensors, which cannot move once a step is captured."""
    captured_rows: int = 0
    """Those of the graph that is being captured or measured."""
    traced: dict[Specialisation, None] = field(default_factory=dict)
    """On the meta device, each kernel that would have run."""
    _scratch: dict[str, tuple[int, torch.Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def is_card(self) -> bool:
        return self.device.type == "cuda"

    @cached_property
    def is_tracing(self) -> bool:
        return self.device.type == "meta"

    def enter(self) -> None:
        """Make this the calling thread's card, which is where Triton launches."""
        if self.is_card:
            torch.cuda.set_device(self.device)

    def synchronise(self) -> None:
        if self.is_card:
            torch.cuda.synchronize(self.device)

    def mark(self) -> Callable[[], None]:
        """Returns a function that sleeps until the steps' stream has come this far."""
        if not self.is_card:
            return lambda: None
        event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.default_stream(self.device))
        return cast(Callable[[], None], event.synchronize)

    def copy_aside(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """From any thread, on a stream of its own, so that no step waits for it. Only that thread does."""
        if not self.is_card:
            target.copy_(source)
            return
        self.enter()
        stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(stream):
            target.copy_(source)
        stream.synchronize()

    def memory(self) -> tuple[int, int]:
        """The free and the total bytes."""
        return torch.cuda.mem_get_info(self.device) if self.is_card else (_PRETENDED_BYTES, _PRETENDED_BYTES)

    def release_memory(self) -> None:
        """Give the driver back what torch keeps ready."""
        self._scratch.clear()
        if self.is_card:
            gc.collect()
            torch.cuda.empty_cache()

    def count_splits(self, num_programs: int, most: int) -> int:
        """Into how many parts, up to `most`, to cut each program's work so as to keep the card busy."""
        return min(max(_PROGRAMS_PER_UNIT * self.target.num_units // max(num_programs, 1), 1), most)

    def launch(self, kernel: Any, grid: Sequence[int], *args: Any, **keywords: Any) -> None:
        """`kernel[grid](*args, **keywords)`. Keywords may include Triton's `num_warps` and `num_stages`."""
        keywords.setdefault("enable_fp_fusion", False)  # Or two kernels could round one formula differently.
        if self.is_tracing:
            self.traced[specialise(kernel, args, keywords)] = None
        elif all(grid):
            kernel[tuple(grid)](*args, **keywords)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def scratch(self, name: str, size: int, dtype: torch.dtype) -> torch.Tensor:
        """At least `size` values, until the name is next used. It saves an allocation, but is not for a graph's ops."""
        room, tensor = self._scratch.get(name, (0, None))
        if tensor is None or room < size:
            tensor = self.empty(size, dtype=dtype)
            self._scratch[name] = size, tensor
        return tensor

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def tensor(self, values: NDArray[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
        """A contiguous copy, in the array's own type unless one is given. It waits, so it is for loading only."""
        own: torch.dtype = getattr(torch, values.dtype.name)
        if self.is_tracing or not values.size:
            return self.empty(*values.shape, dtype=dtype or own)
        # torch knows neither ml_dtypes nor read-only memory.
        raw = torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
        return raw.view(own).reshape(values.shape).to(self.device).to(dtype or own)
