"""The import path that scripts written for vLLM use."""

import uuid

__all__ = ["random_uuid"]


def random_uuid() -> str:
    """An id for a request."""
    return uuid.uuid4().hex
