"""A trainer's whole side of an update, under vLLM's names: it calls the server's routes, and sends beside them."""

import json
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch

from octavo.api.weight_transfer import Sender
from octavo.compat.training import ParamMeta, WeightSource
from octavo.core.background import in_background

_REFUSAL_SECONDS = 10.0
"""How long the server may take to answer, once either side has hung up."""


class HTTPVLLMWeightSyncClient:
    def __init__(self, base_url: str, timeout: float | None = 300) -> None:
        self.base_url = base_url.rstrip("/")
        self.timeout = timeout

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("init_weight_transfer_engine", init_info=init_info)

    def shutdown_weight_transfer_engine(self) -> None:
        self._post("shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._post("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("update_weights", update_info=update_info)

    def finish_weight_update(self) -> None:
        self._post("finish_weight_update")

    def _post(self, route: str, **fields: object) -> None:
        request = Request(f"{self.base_url}/{route}", json.dumps(fields).encode(), {"Content-Type": "application/json"})
        try:
            urlopen(request, timeout=self.timeout).close()
        except HTTPError as error:
            raise RuntimeError(f"/{route} answered {error.code}: {error.read().decode(errors='replace')}") from None


@dataclass
class NCCLTrainerInitInfo:
    master_address: str
    master_port: int
    world_size: int
    rank: int = field(kw_only=True)


class NCCLTrainerWeightTransferEngine:
    """Every rank of the trainer makes one, and calls `send_weights`. Only rank 0 talks to the server."""

    def __init__(self, client: HTTPVLLMWeightSyncClient, source: WeightSource, group: Sender | None) -> None:
        self.client = client
        self.source = source
        self.model_update_group = group

    @classmethod
    def trainer_init(
        cls, init_info: NCCLTrainerInitInfo, *, client: HTTPVLLMWeightSyncClient, source: WeightSource
    ) -> Self:
        if init_info.rank != 0:
            return cls(client, source, None)
        address, port, size = init_info.master_address, init_info.master_port, init_info.world_size
        info = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        return cls(client, source, Sender(address, port, size, lambda: client.init_weight_transfer_engine(info)))

    def send_weights(self) -> None:
        listed = self.source.metadata
        if (group := self.model_update_group) is None:
            for _ in self.source.iter_full():  # Gathering a sharded tensor takes every rank.
                pass
            return
        if group.is_destroyed:
            raise RuntimeError("This engine was shut down, or an update failed; call trainer_init again.")
        self.client.start_weight_update()
        listing = {
            "names": [meta.name for meta in listed],
            "dtype_names": [str(meta.dtype).removeprefix("torch.") for meta in listed],
            "shapes": [list(meta.shape) for meta in listed],
        }
        receiving = in_background(lambda: self.client.update_weights(listing))
        try:
            for tensor in _checked(listed, self.source.iter_full()):
                try:
                    group.broadcast(tensor)
                except RuntimeError:
                    for refused in wait([receiving], _REFUSAL_SECONDS).done:
                        refused.result()
                    raise
            receiving.result()
        except BaseException:
            self.shutdown()
            wait([receiving], _REFUSAL_SECONDS)  # If it came late, it would spoil the next try.
            raise
        self.client.finish_weight_update()

    def shutdown(self) -> None:
        if self.model_update_group:
            self.model_update_group.destroy()


def _checked(listed: list[ParamMeta], tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Only bytes travel, so the server could not tell two tensors of one size apart."""
    for meta, (name, tensor) in zip(listed, tensors, strict=True):
        if (name, tensor.dtype, tuple(tensor.shape)) != (meta.name, meta.dtype, tuple(meta.shape)):
            raise ValueError(f"iter_full gave {name!r} as {tensor.dtype} {tuple(tensor.shape)} in the place of {meta}.")
        yield tensor
