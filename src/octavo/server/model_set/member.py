"""One model of a set: what lasts from one load to the next, and the work of loading and unloading it."""

import asyncio
import gc
import logging
import time
from contextlib import closing
from dataclasses import replace

from octavo.api.adapters import LoadedLoRA
from octavo.api.async_llm import AsyncLLM
from octavo.api.offload import off_loop
from octavo.backends.select import create_backend
from octavo.core import host
from octavo.core.engine_info import DeviceInfo
from octavo.core.environment import check_environment
from octavo.core.errors import OctavoError
from octavo.core.pooling import PoolingInfo
from octavo.engine.settings import check_settings
from octavo.loading.capacity import Sharding
from octavo.loading.draft_specs import open_spec
from octavo.loading.model_spec import ModelSpec
from octavo.server.args import ModelSettings
from octavo.server.errors import ApiError
from octavo.server.model_set.metrics import Totals
from octavo.server.model_set.policy import Occupant
from octavo.server.model_set.sizing import Footprint, measure, with_part
from octavo.server.service import Service

logger = logging.getLogger(__name__)


class Member(Occupant):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        check_settings(settings.engine_args)
        check_environment(refuses_unknown=settings.engine_args.fail_on_environ_validation)
        self.settings = settings
        self.names = settings.names
        self.name = self.names[0]
        self.adapters = {lora.name: lora for lora in settings.loras}
        """They keep their weights when the model is unloaded, so a name means the same adapter after each load."""
        with closing(create_backend(settings.engine_args)) as backend:
            self.device: DeviceInfo = backend.describe()
        self.footprint: Footprint | None = None
        """None if its config cannot be read."""
        self.has_files = False
        self.fetching: asyncio.Task[None] | None = None
        self.num_awaiting_files = 0
        self.error: str | None = None
        """Why its last load, or its engine, failed."""
        self.service: Service | None = None
        self.totals = Totals(self.name)
        self.num_loads = 0
        self.num_failures = 0

    @property
    def pooling(self) -> PoolingInfo | None:
        return self.footprint.model.pooling if self.footprint else None

    @property
    def num_waiting(self) -> int:
        return self.num_awaiting_files + len(self.waiting)

    @property
    def shown_state(self) -> str:
        if self.fetching:
            return "loading"
        return "failed" if self.error and self.state == "unloaded" else self.state

    def measure(self, budget_bytes: int, *, download: bool = False) -> None:
        """The weights' own headers may correct what the config said, so it is done again once they are here."""
        args = self.settings.engine_args
        spec = open_spec(args)
        if download:
            spec.download()
            if draft_args := args.draft_args:
                ModelSpec(draft_args).download()
        self.footprint = measure(args, Sharding.on(self.device, args, spec), self.device, budget_bytes)

    def note_failure(self, error: Exception) -> None:
        is_ours = isinstance(error, OctavoError)
        self.error = str(error) if is_ours else f"{type(error).__name__}: {error}"
        self.has_files = False
        self.num_failures += 1
        logger.error("%s", self.failure(), exc_info=None if is_ours else error)

    def failure(self) -> ApiError:
        return ApiError(500, "InternalServerError", f"The model {self.name} cannot be loaded. {self.error}")

    async def load(self) -> Service:
        start = time.monotonic()
        args = with_part(self.settings.engine_args, self.device, self.num_bytes)
        # With the same seed, requests that bring none would draw the same samples after every load.
        args = replace(args, seed=args.seed + self.num_loads)
        llm = await off_loop(AsyncLLM.from_engine_args, args)
        try:
            for name, lora in list(self.adapters.items()):
                loaded = lora if isinstance(lora, LoadedLoRA) else await llm.prepare_lora(lora)
                if name in self.adapters:
                    self.adapters[name] = loaded
            service = self.service = await off_loop(Service, llm, args, self.settings.args, [])
        except Exception:
            await off_loop(llm.shutdown)
            raise
        service.adapters = self.adapters
        self.totals.follow(service.metrics)
        self.error = None
        self.num_loads += 1
        logger.info("Loaded %s in %.1f s.", self.name, time.monotonic() - start)
        return service

    async def unload(self) -> None:
        if self.service is not None:
            self.totals.follow(None)
            await off_loop(self.service.llm.shutdown)
            await off_loop(self.service.close)
            self.service = None
            logger.info("Unloaded %s.", self.name)
        await off_loop(_give_memory_back)


def _give_memory_back() -> None:
    gc.collect()
    host.trim_heap()
