"""The import path that scripts written for vLLM use."""

from octavo.core.refusals import PoolingParams

__all__ = ["PoolingParams"]
