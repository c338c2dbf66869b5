"""Code that a flag brings in: the user's middleware, and OpenTelemetry. None of it is imported otherwise."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from octavo.core.errors import SettingError, StartupError
from octavo.core.extras import install_line
from octavo.server.args import ServerArgs

if TYPE_CHECKING:
    from octavo.server.telemetry.traces import Traces


def check_extensions(args: ServerArgs) -> None:
    """Fail now rather than after the model has loaded."""
    for path in args.middleware:
        load_middleware(path)
    if traces := start_traces(args, model_name=""):
        traces.close()


def load_middleware(path: str) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:
        raise SettingError(f"--middleware {path} cannot be imported ({error!r}); check PYTHONPATH.") from None
    if inspect.iscoroutinefunction(found):
        from starlette.middleware.base import BaseHTTPMiddleware

        return partial(BaseHTTPMiddleware, dispatch=found)
    if not inspect.isclass(found):
        raise SettingError(f"--middleware {path} must be a class or an async function, as in package.module.name.")
    return found


def start_traces(args: ServerArgs, model_name: str) -> "Traces | None":
    if not args.otlp_traces_endpoint:
        return None
    try:
        from octavo.server.telemetry.traces import Traces

        return Traces(args.otlp_traces_endpoint, model_name)
    except ImportError as error:
        raise StartupError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}); install it with: {install_line('otel')}"
        ) from None
