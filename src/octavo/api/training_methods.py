"""The methods that a trainer calls on `LLM` and `AsyncLLM`: pauses, sleep and new weights."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from octavo.api.control import Control, PauseMode
from octavo.api.offload import off_loop
from octavo.api.tensor_spool import NamedTensors
from octavo.api.trainer_link import TrainerLink
from octavo.compat.training import request_field, run_rpc


class TrainingMethods:
    _control: Control
    _trainer: TrainerLink

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Level 0 stops scheduling, 1 also frees the cache, and 2 the weights. `mode` is as for a pause."""
        self._trainer.finish_taken()
        self._control.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Wake `weights`, `kv_cache` or by default all, and say whether all is awake now."""
        self._trainer.finish_taken()
        return self._control.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._control.is_sleeping

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """For requests on other threads, as `AsyncLLM.pause_generation` is."""
        self._control.pause(mode, clear_cache=clear_cache)

    def resume_generation(self) -> None:
        self._control.resume()

    def reload_weights(self, weights_path: str | PathLike[str] | None = None) -> None:
        """Serve another checkpoint of the same model, or the current one as it is on disk now."""
        self._trainer.finish_taken()
        self._control.reload_weights(weights_path)

    def load_weights(self, weights: NamedTensors, *, partial: bool = False) -> None:
        """Serve these numpy or torch tensors, under a checkpoint's names. Unless `partial`, they are all parameters.

        A refusal is a `ValidationError`, and changes nothing.
        """
        self._trainer.finish_taken()
        self._control.load_weights(weights, partial=partial)

    def collective_rpc(
        self,
        method: object,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """vLLM's way to say `reload_weights`, which is its only method. An update is never cut short by `timeout`."""
        run_rpc(self.reload_weights, self.load_weights, method, args, kwargs)
        return [None] * self._trainer.replica_size

    def get_world_size(self, include_dp: bool = True) -> int:
        """The ranks that this engine stands for in a trainer's group."""
        return self._trainer.world_size if include_dp else self._trainer.replica_size

    def init_weight_transfer_engine(self, request: Any) -> None:
        self._trainer.connect(request_field(request, "init_info"))

    def shutdown_weight_transfer_engine(self) -> None:
        self._trainer.disconnect()

    def start_weight_update(self) -> None:
        self._trainer.start()

    def update_weights(self, request: Any) -> None:
        self._trainer.receive(request_field(request, "update_info"))

    def finish_weight_update(self) -> None:
        self._trainer.finish()


class Training(TrainingMethods):
    def __init__(self, control: Control, trainer: TrainerLink) -> None:
        self._control = control
        self._trainer = trainer


class AsyncTrainingMethods:
    """Each is `LLM`'s method on another thread. It runs to its end, even if its task is cancelled."""

    _control: Control
    _trainer: TrainerLink

    @property
    def is_altered(self) -> bool:
        """Whether it is paused, asleep or linked to a trainer, or has other weights than it started with."""
        return self._control.is_altered or self._trainer.is_in_use

    @property
    def why_closed(self) -> str | None:
        """Why a server should turn new requests away for now."""
        return self._control.why_closed

    @property
    def _blocking(self) -> Training:
        return Training(self._control, self._trainer)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> None:
        """Return once no step runs. New requests wait for `resume_generation`.

        Open requests are aborted, waited for, or kept where they are. Those that are kept also keep the prefix cache.
        """
        mode = "wait" if wait_for_inflight_requests else mode
        await off_loop(self._control.pause, mode, clear_cache=clear_cache)

    async def resume_generation(self) -> None:
        await off_loop(self._control.resume)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await off_loop(self._blocking.sleep, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return await off_loop(self._blocking.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._control.is_sleeping

    async def reload_weights(self, weights_path: str | PathLike[str] | None = None) -> None:
        await off_loop(self._blocking.reload_weights, weights_path)

    async def load_weights(self, weights: NamedTensors, *, partial: bool = False) -> None:
        await off_loop(self._blocking.load_weights, weights, partial=partial)

    async def collective_rpc(
        self,
        method: object,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        return await off_loop(self._blocking.collective_rpc, method, timeout, args, kwargs)

    def get_world_size(self, include_dp: bool = True) -> int:
        return self._blocking.get_world_size(include_dp)

    async def init_weight_transfer_engine(self, request: Any) -> None:
        await off_loop(self._blocking.init_weight_transfer_engine, request)

    async def shutdown_weight_transfer_engine(self) -> None:
        await off_loop(self._trainer.disconnect)

    async def start_weight_update(self) -> None:
        await off_loop(self._trainer.start)

    async def update_weights(self, request: Any) -> None:
        await off_loop(self._blocking.update_weights, request)

    async def finish_weight_update(self) -> None:
        await off_loop(self._trainer.finish)
