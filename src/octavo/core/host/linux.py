"""Linux. Containers are limited by cgroups, which the usual figures ignore."""

import contextlib
import ctypes
import math
import mmap
import os
import platform
import re
import resource
import signal
import tempfile
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

CAN_BIND = True
"""Whether `bind_to` works."""
LOOPBACK_INTERFACE = "lo"

_ROOT = Path("/")
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it only from 3.13 on.
_PR_SET_PDEATHSIG = 1
_PR_SET_TIMERSLACK = 29
_TIMER_SLACK_NS = 100_000_000


# The machine


def usable_cores(root: Path = _ROOT) -> int:
    """The processors that we may run on, capped by any CPU quota."""
    cores = len(allowed_processors())
    for folder in _cgroup_folders(root, "cpu"):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return max(cores, 1)


def total_memory_bytes(root: Path = _ROOT) -> int:
    installed = _counters(root / "proc/meminfo").get("MemTotal", 0) * 1024
    installed = installed or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_memory_limits(root).values()])


def free_memory_bytes(root: Path = _ROOT) -> int:
    """What we can take without swapping. Cached files count as free, since the kernel gives them up."""
    free = total_memory_bytes(root)
    if (available := _counters(root / "proc/meminfo").get("MemAvailable")) is not None:
        free = min(free, available * 1024)
    for folder, limit in _memory_limits(root).items():
        used = int(_read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or 0)
        stat = _counters(folder / "memory.stat")
        cached = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
        free = min(free, limit - used + cached)
    return max(free, 0)


def cpu_name(root: Path = _ROOT) -> str:
    for line in _read(root / "proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return " ".join(value.split())
    return f"{platform.machine()} CPU"


def cpu_flags() -> str:
    """The processor's extensions, or nothing if they are not shown."""
    found = re.search(r"^(?:flags|Features)\s*: (.*)", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def max_open_files() -> int:
    """How far this process may raise its soft limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


# Processors


def allowed_processors() -> set[int]:
    return os.sched_getaffinity(0)


def bind_to(processors: Collection[int]) -> None:
    """Bind the calling thread, and the threads and processes that it starts later."""
    os.sched_setaffinity(0, processors)


def numa_nodes(processors: Collection[int], root: Path = _ROOT) -> list[list[int]]:
    """These processors by node, with the threads of a core side by side."""
    places = []
    for processor in processors:
        folder = root / f"sys/devices/system/cpu/cpu{processor}"
        node = min((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), default=0)
        first_sibling = re.match(r"\d+", _read(folder / "topology/thread_siblings_list"))
        places.append((node, int(first_sibling[0]) if first_sibling else processor, processor))
    return [[place[2] for place in node] for _, node in groupby(sorted(places), lambda place: place[0])]


@contextlib.contextmanager
def unobtrusive_threads() -> Iterator[None]:
    """Threads that start meanwhile preempt nobody, and their timers may be a tenth of a second late."""
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return

    def adopt(policy: int, slack_ns: int) -> None:
        with contextlib.suppress(OSError):  # Some sandboxes have only one policy.
            os.sched_setscheduler(0, policy, os.sched_param(0))
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(slack_ns))

    adopt(os.SCHED_BATCH, _TIMER_SLACK_NS)
    try:
        yield
    finally:
        adopt(os.SCHED_OTHER, 0)  # A slack of 0 stands for the usual one.


# Memory


def reserve_pages(size_bytes: int, *, huge: bool) -> mmap.mmap:
    """Zeros, which take memory only once they are written. `huge` asks for huge pages."""
    pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    if huge:
        with contextlib.suppress(OSError):  # A kernel may be built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def map_file(descriptor: int, size_bytes: int = 0, offset: int = 0, *, lazily: bool = False) -> mmap.mmap:
    """Read-only. A size of 0 is the whole file. Unless `lazily`, all of it is read ahead."""
    flags = mmap.MAP_SHARED | (0 if lazily else mmap.MAP_POPULATE)
    return mmap.mmap(descriptor, size_bytes, flags, mmap.PROT_READ, offset=offset)


def map_in_huge_pages(descriptor: int) -> mmap.mmap:
    """A whole file, read-only, in huge pages where the file system can cache it in those."""
    pages = mmap.mmap(descriptor, 0, mmap.MAP_SHARED, mmap.PROT_READ)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def replace_with_own_pages(address: int, size_bytes: int) -> bool:
    """Put a private copy, in huge pages, in the place of some mapped ones. Other threads may read them meanwhile.

    Both numbers are multiples of a huge page. False means that nothing has changed, as before Linux 5.7.
    """
    huge_page_bytes, may_move, fixed, keep_source = 2 << 20, 1, 2, 4
    mremap = ctypes.CDLL(None).mremap
    mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
    mremap.restype = ctypes.c_void_p
    with reserve_pages(size_bytes + huge_page_bytes, huge=True) as pages:
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        start += -start % huge_page_bytes
        ctypes.memmove(start, address, size_bytes)
        return bool(mremap(start, size_bytes, size_bytes, may_move | fixed | keep_source, address) == address)


def trim_heap() -> None:
    """Give freed memory back to the system. glibc otherwise keeps what a thread has freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def keep_heaps_small() -> None:
    """Once a large block is freed, glibc lets each thread's heap keep up to 64 MiB that `trim_heap` cannot reach."""
    trim_threshold, mmap_threshold = -1, -3
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(mmap_threshold, 1 << 20)
        set_option(trim_threshold, 2 << 20)


# Processes


@contextlib.contextmanager
def file_for_children(name: str) -> Iterator[tuple[int, str]]:
    """An empty file's descriptor, and a path by which a child that has inherited that can open it again.

    It has no name, so not even SIGKILL leaves it behind, and a container's small /dev/shm does not limit it.
    """
    has_memory_files = hasattr(os, "memfd_create")  # Builds of Python for an old glibc lack the call.
    with os.fdopen(os.memfd_create(name), "rb") if has_memory_files else tempfile.TemporaryFile(prefix=name) as file:
        yield file.fileno(), f"/proc/self/fd/{file.fileno()}"


def die_with_parent() -> None:
    """Be killed, even while stopped, when the thread that started this process ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def is_stopped(process_id: int) -> bool:
    """By a signal or a debugger."""
    return _read(_ROOT / f"proc/{process_id}/stat").rpartition(")")[2].split()[:1] in (["T"], ["t"])


def data_bytes() -> int:
    """What RLIMIT_DATA counts of this process, or 0 if that is not shown."""
    pages = _read(_ROOT / "proc/self/statm").split()
    return int(pages[5]) * mmap.PAGESIZE if pages else 0


def anonymous_bytes(process_id: int) -> int:
    """A process's resident memory that no file backs, or 0 if it has gone."""
    pages = _read(_ROOT / f"proc/{process_id}/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


def _memory_limits(root: Path) -> dict[Path, int]:
    texts = {
        folder: _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        for folder in _cgroup_folders(root, "memory")
    }
    return {folder: int(text) for folder, text in texts.items() if text.isdigit()}


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """Our cgroup and all above it, in either version of the interface: a limit on any of them binds."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            folders += [mount / part for part in (own, *own.parents)]
    return folders


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
