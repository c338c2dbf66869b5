"""The import path that scripts written for vLLM use."""

from octavo.core.lora_request import LoRARequest

__all__ = ["LoRARequest"]
