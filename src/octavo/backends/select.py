"""Chooses the back end. Each is imported only when chosen, so that a broken one cannot stop another."""

from octavo.backends.base import Backend
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError


def create_backend(args: EngineArgs) -> Backend:
    exact = args.dtype in ("float", "float32")
    if args.backend in ("auto", "cpu"):
        from octavo.backends.cpu.backend import CpuBackend
        from octavo.backends.cpu.self_test import self_test

        backend = CpuBackend(exact=exact)
        self_test(backend.library, exact=exact)
        return backend
    if args.backend == "portable":
        from octavo.backends.portable.backend import PortableBackend

        return PortableBackend(exact=exact)
    raise StartupError(f"There is no back end {args.backend!r}; choose auto, cpu or portable.")
