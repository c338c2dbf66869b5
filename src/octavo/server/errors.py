"""Failures as HTTP sees them. Each protocol spells an `ApiError` in its own way."""

import logging

from starlette.exceptions import HTTPException

from octavo.core.errors import EngineDeadError, OctavoError, ValidationError

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""nginx's status for a request that nobody waits for any more."""


class ApiError(OctavoError):
    def __init__(self, status: int, kind: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.kind, self.param = status, kind, param


def malformed(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "Bad Request", message, param)


def unavailable(message: str) -> ApiError:
    return ApiError(503, "Service Unavailable", message)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        # Many clients show the message alone.
        note = f" (parameter={error.param})" if error.param and error.param not in str(error) else ""
        return ApiError(400, "BadRequestError", f"{error}{note}", error.param)
    if isinstance(error, EngineDeadError):
        return ApiError(500, "InternalServerError", str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, error.detail)
    logger.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(500, "InternalServerError", "The server failed on this request; its log has the cause.")
