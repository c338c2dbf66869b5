"""An update that a trainer sends in pieces. They are only kept, and generation goes on, until the last has come."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from octavo.api.control import Control
from octavo.api.tensor_spool import Files, NamedTensors, count_bytes, remove
from octavo.core.checks import wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo
from octavo.core.errors import ValidationError
from octavo.core.extras import install_line
from octavo.core.new_weights import WeightTransferConfig

if TYPE_CHECKING:
    from octavo.api.weight_transfer import Receiver

_MAX_AXES = 8


class TrainerLink:
    def __init__(self, control: Control, args: EngineArgs, model: ModelInfo) -> None:
        self.world_size = args.num_ranks
        self.replica_size = args.parallelism.num_devices
        self._control = control
        self._config = WeightTransferConfig.read(args.weight_transfer_config)
        self._seconds = args.distributed_timeout_seconds
        self._max_values = model.num_parameters
        self._receiver: Receiver | None = None
        self._files: Files | None = None
        """Those of the open update."""
        self._is_from_this_process = False
        self._lock = threading.RLock()

    @property
    def is_in_use(self) -> bool:
        return self._receiver is not None or self._files is not None

    def connect(self, info: Mapping[str, Any]) -> None:
        """Join the group that the trainer opens meanwhile."""
        self._check_enabled()
        address = _field(info, "master_address", "the trainer's address", lambda a: isinstance(a, str) and a != "")
        port = _field(info, "master_port", "a port", lambda port: type(port) is int and 0 < port < 65536)
        first = _field(info, "rank_offset", "at least 1", lambda rank: type(rank) is int and rank >= 1)
        least = first + self.world_size
        _field(info, "world_size", f"at least {least}", lambda size: type(size) is int and size >= least)
        if find_spec("torch") is None:
            raise ValidationError(f"A weight transfer needs torch; install it with: {install_line('distributed')}")
        from octavo.api.weight_transfer import Receiver

        with self._lock:
            self.disconnect()
            try:
                self._receiver = Receiver(address, port, first, self.world_size, self._seconds)
            except (RuntimeError, OSError, ValueError) as error:
                raise ValidationError(
                    f"No trainer answered at {address!r}, port {port} ({_first_line(error)}). Start it under `octavo "
                    "run`, with its address in VLLM_HOST_IP if it is on another machine."
                ) from error

    def disconnect(self) -> None:
        with self._lock:
            self._drop_update()
            if self._receiver:
                self._receiver.hang_up()
            self._receiver = None

    def start(self) -> None:
        """An update that is open already is dropped: its trainer has failed."""
        self._check_enabled()
        with self._lock:
            self._drop_update()
            self._files = {}

    def receive(self, info: Mapping[str, Any]) -> None:
        """Take the tensors that the trainer broadcasts meanwhile. A refusal hangs up, which ends its wait."""
        self._check_enabled()
        with self._lock, _on_failure(self.disconnect):
            listed = self._read_listing(info)
            if self._receiver is None:
                raise ValidationError("No trainer is connected; call init_weight_transfer_engine first.")
            files = self._open_files()
            for name, dtype_name, shape, num_bytes in listed:
                try:
                    self._control.spool.write(name, dtype_name, shape, self._receiver.receive(num_bytes), files)
                except (RuntimeError, MemoryError, ValidationError) as error:
                    raise ValidationError(
                        f"The weights are unchanged, as the trainer's {name!r} did not arrive: {_first_line(error)}. "
                        "Call init_weight_transfer_engine again."
                    ) from None

    def finish(self) -> None:
        with self._lock:
            files = self._open_files()
            self._files = None
            self._is_from_this_process = False
            self._control.load_files(files, partial=bool(self._config and self._config.partial))

    def take(self, tensors: NamedTensors) -> None:
        """For a trainer in this process that never says when it has finished. `finish_taken` is called for it."""
        with self._lock, _on_failure(self._drop_update):
            if self._files is None:
                self._files = {}
                self._is_from_this_process = True
            self._control.spool.write_all(tensors, self._files)

    def finish_taken(self) -> None:
        if self._is_from_this_process:  # Every request comes here, and must not wait for a transfer's lock.
            with self._lock:
                if self._is_from_this_process:
                    self.finish()

    def _read_listing(self, info: Mapping[str, Any]) -> list[tuple[str, str, list[int], int]]:
        def is_shape(shape: object) -> bool:
            is_short = isinstance(shape, list | tuple) and len(shape) <= _MAX_AXES
            sizes: Any = shape
            return is_short and all(type(n) is int and n > 0 for n in sizes) and math.prod(sizes) <= self._max_values

        names = _field(info, "names", "a list of strings", _list_of(lambda name: isinstance(name, str)))
        dtypes = _field(info, "dtype_names", "a list of strings", _list_of(lambda name: isinstance(name, str)))
        shapes = _field(info, "shapes", "a list of shapes, none larger than the model", _list_of(is_shape))
        if not len(names) == len(dtypes) == len(shapes):
            raise ValidationError("names, dtype_names and shapes must have the same length.", "update_info")
        if info.get("src", 0) != 0:
            raise wrong("src", "0, as only the trainer's first rank can send", info["src"])
        return [(*entry, count_bytes(*entry)) for entry in zip(names, dtypes, shapes, strict=True)]

    def _open_files(self) -> Files:
        if self._files is None:
            raise ValidationError("No update is open, or the last one has failed; call start_weight_update.")
        return self._files

    def _check_enabled(self) -> None:
        if self._config is None:
            raise ValidationError("""A weight transfer needs --weight-transfer-config '{"backend": "nccl"}'.""")

    def _drop_update(self) -> None:
        remove((self._files or {}).values())
        self._files = None
        self._is_from_this_process = False


@contextmanager
def _on_failure(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise


def _field(info: Mapping[str, Any], name: str, expected: str, is_valid: Callable[[Any], bool]) -> Any:
    value = info.get(name) if isinstance(info, Mapping) else None
    if not is_valid(value):
        raise wrong(name, expected, value)
    return value


def _list_of(is_valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda items: isinstance(items, list | tuple) and all(map(is_valid, items))


def _first_line(error: Exception) -> str:
    """torch adds a backtrace of its C++."""
    return str(error).partition("\n")[0].rstrip(".")
