"""Pauses the replicas, puts them to sleep, and gives them new weights. Its methods block, and any thread may call them.

Replicas change together: each loads the new weights beside its old ones, and adopts them only once all have.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from operator import methodcaller
from os import PathLike, fspath
from typing import TYPE_CHECKING, Literal, ParamSpec, TypeAlias, TypeVar

from octavo.api.tensor_spool import Files, NamedTensors, TensorSpool, remove
from octavo.core.checks import wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import ValidationError
from octavo.core.new_weights import NewCheckpoint, NewTensors, NewWeights

if TYPE_CHECKING:
    from octavo.api.replicas import Replicas

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
TAGS = ("weights", "kv_cache", "scheduling")
_MEMORY_TAGS = frozenset(TAGS[:2])
_DRAIN_POLL_SECONDS = 0.02


def _uninterrupted(change: Callable[P, T]) -> Callable[P, T]:
    """Signals go to the main thread, so on another Ctrl-C cannot leave the engines between two orders."""

    @wraps(change)
    def on_another_thread(*args: P.args, **kwargs: P.kwargs) -> T:
        with ThreadPoolExecutor(1, "octavo-control") as pool:
            return pool.submit(change, *args, **kwargs).result()

    return on_another_thread


class Control:
    def __init__(self, replicas: "Replicas", args: EngineArgs) -> None:
        self._replicas: Replicas = weakref.proxy(replicas)  # Dropping the engine must free it at once.
        self._may_sleep = args.enable_sleep_mode
        self._shares_experts = args.parallelism.replicas > 1
        self.spool = TensorSpool()
        self._updates: list[Files] = []
        """The tensors that lie over the checkpoint, the latest update first."""
        self._sleeping: frozenset[str] = frozenset()
        self._pause_mode: PauseMode | None = None
        self._has_new_weights = False
        self._changing = threading.Lock()

    @property
    def is_sleeping(self) -> bool:
        return bool(self._sleeping)

    @property
    def is_altered(self) -> bool:
        """Whether a new start would lose something."""
        return self._has_new_weights or self.is_sleeping or self._pause_mode is not None or self._changing.locked()

    @property
    def why_closed(self) -> str | None:
        """Why a server should turn new requests away. Under the mode `keep` they queue."""
        if self._pause_mode == "keep":
            return None
        if self.is_sleeping:
            return "The model is asleep until /wake_up."
        return self._pause_mode and "Generation is paused until /resume."

    def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        if mode not in ("abort", "wait", "keep"):
            raise wrong("mode", "abort, wait or keep", mode)
        replicas = self._replicas
        self._pause_mode = mode
        open_ids = replicas.pause(freeze=mode != "wait").result()
        while mode == "wait" and replicas.is_paused and replicas.has_work().result():
            time.sleep(_DRAIN_POLL_SECONDS)
        for request_id in open_ids if mode == "abort" else ():
            replicas.abort(request_id)
        if clear_cache:
            replicas.reset_prefix_cache().result()

    def resume(self) -> None:
        """An engine whose memory is asleep still runs nothing."""
        self._pause_mode = None
        self._sleeping -= {"scheduling"}
        self._replicas.resume().result()

    @_uninterrupted
    def sleep(self, level: int, mode: PauseMode) -> None:
        if type(level) is not int or level not in (0, 1, 2):
            raise wrong("level", "0, 1 or 2", level)
        if level and not self._may_sleep:
            raise ValidationError(f"Sleep at level {level} needs --enable-sleep-mode, or enable_sleep_mode=True.")
        self.pause(mode, clear_cache=False)
        with self._changing:
            self._sleeping |= set(TAGS) if level else {"scheduling"}
            if level:
                self._tell(methodcaller("sleep", level == 2))

    @_uninterrupted
    def wake_up(self, tags: Iterable[str] | None) -> bool:
        """Returns whether all is awake. Memory is taken only then, so weights that get replaced are never read."""
        woken = list(TAGS if tags is None else tags) if isinstance(tags, Iterable | None) else [tags]
        if not all(tag in TAGS for tag in woken):
            raise wrong("tags", "a list of weights, kv_cache and scheduling", tags)
        with self._changing:
            if not self._sleeping:
                return True
            if (self._sleeping & _MEMORY_TAGS).difference(woken):
                self._sleeping = self._sleeping.difference(woken)
                return False
            if self._sleeping & _MEMORY_TAGS:
                if refusal := self._replace(None):
                    raise ValidationError(f"The model stays asleep. {refusal}")
                self._tell(methodcaller("wake"))
            self._sleeping = frozenset()
            self.resume()
        return True

    @_uninterrupted
    def reload_weights(self, path: str | PathLike[str] | None) -> None:
        if not isinstance(path, str | PathLike | None):
            raise wrong("weights_path", "a folder, a GGUF file or a name on the hub", path)
        with self._changing:
            self._update(NewCheckpoint(None if path is None else fspath(path)), [])

    def load_weights(self, tensors: NamedTensors, *, partial: bool) -> None:
        files: Files = {}
        try:
            self.spool.write_all(tensors, files)
        except BaseException:
            remove(files.values())
            raise
        self.load_files(files, partial=partial)

    @_uninterrupted
    def load_files(self, files: Files, *, partial: bool) -> None:
        """The files are the spool's, and are no longer the caller's to remove."""
        if not files:
            raise ValidationError("The weights are unchanged, as the update has no tensors.")
        with self._changing:
            earlier = ({name: path for name, path in one.items() if name not in files} for one in self._updates)
            updates = [files, *filter(None, earlier)]
            try:
                self._update(NewTensors(tuple(tuple(one.values()) for one in updates), partial), updates)
            except ValidationError:
                remove(files.values())
                raise

    def _update(self, weights: NewWeights, updates: list[Files]) -> None:
        if self._shares_experts:  # One replica would take the new experts while another still needs the old.
            raise ValidationError(
                "The weights are unchanged, as the replicas share their experts; start with --enable-sleep-mode."
            )
        start = time.monotonic()
        refusal = self._replace(weights)
        if not self._sleeping & _MEMORY_TAGS:
            self._tell(methodcaller("wake"))
        if refusal:
            if isinstance(weights, NewTensors) and "; " in refusal:  # The loader's remedies are for checkpoints.
                refusal = refusal.rpartition("; ")[0] + "."
            raise ValidationError(f"The weights are unchanged. {refusal}")
        kept = {path for one in updates for path in one.values()}
        remove(path for one in self._updates for path in one.values() if path not in kept)
        self._updates = updates
        self._has_new_weights = True
        logger.info("Loaded new weights in %.1f s.", time.monotonic() - start)

    def _replace(self, weights: NewWeights | None) -> str:
        """None brings back weights that sleep has dropped. Returns why nothing was replaced, if so."""
        refusal = self._tell(methodcaller("stage_weights", weights))
        self._tell(methodcaller("settle_weights", adopt=not refusal, are_new=weights is not None))
        return refusal

    def _tell(self, order: Callable[..., str | None]) -> str:
        """Returns the first replica's refusal, if any refuses."""
        return next(filter(None, self._replicas.ask(order, list).result()), "")
