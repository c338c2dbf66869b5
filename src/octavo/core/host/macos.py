"""macOS. It has no cgroups, NUMA nodes or huge pages to ask for, and binds no thread to a processor."""

import contextlib
import ctypes
import mmap
import os
import platform
import sys
import tempfile
from collections.abc import Collection, Iterator

import psutil

CAN_BIND = False
LOOPBACK_INTERFACE = "lo0"


# The machine


def usable_cores() -> int:
    """The performance cores. A step would wait for the items that an efficiency core took."""
    return _number("hw.perflevel0.logicalcpu") or os.cpu_count() or 1


def total_memory_bytes() -> int:
    return psutil.virtual_memory().total


def free_memory_bytes() -> int:
    return psutil.virtual_memory().available


def cpu_name() -> str:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace") or f"{platform.machine()} CPU"


def cpu_flags() -> str:
    return " ".join(name.lower() for name in ("DotProd", "I8MM", "BF16") if _number(f"hw.optional.arm.FEAT_{name}"))


def max_open_files() -> int:
    """The hard limit reads as infinite, but a soft limit above this one is refused."""
    return _number("kern.maxfilesperproc") or 10240


# Processors


def allowed_processors() -> set[int]:
    return set(range(os.cpu_count() or 1))


def bind_to(processors: Collection[int]) -> None:
    raise OSError("macOS binds no thread to a processor")


def numa_nodes(processors: Collection[int]) -> list[list[int]]:
    return [sorted(processors)]


@contextlib.contextmanager
def unobtrusive_threads() -> Iterator[None]:
    yield


# Memory


def reserve_pages(size_bytes: int, *, huge: bool) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def map_file(descriptor: int, size_bytes: int = 0, offset: int = 0, *, lazily: bool = False) -> mmap.mmap:
    pages = mmap.mmap(descriptor, size_bytes, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset)
    if not lazily:
        pages.madvise(mmap.MADV_WILLNEED)
    return pages


def map_in_huge_pages(descriptor: int) -> mmap.mmap:
    return map_file(descriptor)


def replace_with_own_pages(address: int, size_bytes: int) -> bool:
    return False


def trim_heap() -> None:
    """Its allocator gives large blocks back unasked."""


def keep_heaps_small() -> None:
    """See `trim_heap`."""


# Processes


@contextlib.contextmanager
def file_for_children(name: str) -> Iterator[tuple[int, str]]:
    with tempfile.NamedTemporaryFile(prefix=f"{name}-") as file:
        yield file.fileno(), file.name


def die_with_parent() -> None:
    """There is no such call, so a child must watch for itself."""


def is_stopped(process_id: int) -> bool:
    try:
        return psutil.Process(process_id).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def data_bytes() -> int:
    return psutil.Process().memory_info().vms


def anonymous_bytes(process_id: int) -> int:
    """Mapped files count too."""
    try:
        return psutil.Process(process_id).memory_info().rss
    except psutil.Error:
        return 0


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    """Empty if the system has no such value."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
