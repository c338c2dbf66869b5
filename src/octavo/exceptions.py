"""The import path that scripts written for vLLM use."""

from octavo.core.errors import ValidationError

__all__ = ["VLLMValidationError"]

VLLMValidationError = ValidationError
