"""The store through which torch's ranks find each other, kept in the cluster's own table of keys.

torch's TCPStore would take one more port, and asks DNS for the name of each client.
"""

import time
from collections.abc import Sequence

from ray.experimental import internal_kv
from torch.distributed import Store  # type: ignore[attr-defined]

_POLL_SECONDS = 0.01


class RayStore(Store):
    """It waits without limit, as the engine does the timing."""

    def __init__(self, namespace: str) -> None:
        super().__init__()
        self._namespace = namespace

    def set(self, key: str, value: str | bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(internal_kv._internal_kv_get(key, namespace=self._namespace))

    def check(self, keys: Sequence[str]) -> bool:
        return all(internal_kv._internal_kv_exists(key, namespace=self._namespace) for key in keys)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        while not self.check(keys):
            time.sleep(_POLL_SECONDS)

    def clone(self) -> "RayStore":
        return self
