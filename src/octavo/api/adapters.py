"""The adapters that an engine's callers have loaded. Any thread may use it, and the engine's thread never does."""

import threading
import weakref
from dataclasses import dataclass, field

from octavo.checkpoint.adapter_file import read_adapter
from octavo.core.adapter import Adapter
from octavo.core.checks import wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo
from octavo.core.errors import ValidationError
from octavo.core.lora_request import LoRARequest


@dataclass(frozen=True, eq=False)
class LoadedLoRA(LoRARequest):
    """A request that carries its weights, and so means the same adapter whatever is loaded or removed later."""

    adapter: Adapter = field(kw_only=True, repr=False)


class Adapters:
    def __init__(self, args: EngineArgs, model: ModelInfo) -> None:
        self._args = args
        self._model = model
        self._by_id: dict[int, LoadedLoRA] = {}
        self._in_memory: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._reading = threading.RLock()

    def ids(self) -> set[int]:
        return set(self._by_id)

    def remove(self, lora_id: int) -> bool:
        return self._by_id.pop(lora_id, None) is not None

    def find(self, request: LoRARequest) -> Adapter | None:
        """The request's adapter, if that takes no reading. This never waits."""
        if isinstance(request, LoadedLoRA):
            return request.adapter
        if not isinstance(request, LoRARequest):
            raise wrong("lora_request", "a LoRARequest", request)
        known = self._by_id.get(request.lora_int_id)
        if known is None or request.load_inplace or (known.name, known.path) != (request.name, request.path):
            return None
        return known.adapter

    def add(self, request: LoRARequest) -> Adapter:
        """The request's adapter, which is read if need be and then takes the place of any other with its id."""
        if adapter := self.find(request):
            return adapter
        with self._reading:
            if adapter := self.find(request):  # Another thread was reading it.
                return adapter
            loaded = self._by_id[request.lora_int_id] = self.read(request)
            return loaded.adapter

    def read(self, request: LoRARequest) -> LoadedLoRA:
        """Read an adapter that only the result keeps."""
        if not self._args.enable_lora:
            raise ValidationError(f"The adapter {request.name!r} needs --enable-lora, or enable_lora=True.")
        with self._reading:
            limit = self._args.max_cpu_loras
            in_memory = limit is None or len(self._in_memory) < limit
            adapter = read_adapter(request, self._model, self._args, in_memory=in_memory)
            if in_memory:
                self._in_memory.add(adapter)
        return LoadedLoRA(request.name, request.lora_int_id, request.path, request.base_model_name, adapter=adapter)
