"""Gathers the report on a Python environment and its machine. The probes run side by side."""

import contextlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

from octavo.core import host
from octavo.core.errors import ValidationError
from octavo.doctor.live import cards
from octavo.doctor.live.privacy import Scrubber, public_variables
from octavo.doctor.report import Report

Section: TypeAlias = dict[str, str | list[str]]

UNKNOWN = "Could not collect"
_COMMANDS = {
    "gcc": ["gcc", "--version"],
    "clang": ["clang", "--version"],
    "cmake": ["cmake", "--version"],
    "nvcc": ["nvcc", "--version"],
    "lscpu": ["lscpu"],
    "ldconfig": [shutil.which("ldconfig") or "/sbin/ldconfig", "-p"],
    "nvidia-smi": [
        "nvidia-smi",
        "--query-gpu=name,compute_cap,memory.total,driver_version",
        "--format=csv,noheader,nounits",
    ],
    "nvidia topology": ["nvidia-smi", "topo", "-m"],
    "rocm-smi": ["rocm-smi", "--showtopotype"],
}
_IMPORTED_BY_SERVE = ("numpy", "ml_dtypes", "tokenizers", "uvloop", "httptools", "pydantic_core")
"""The dependencies that hold compiled code."""
_RELEVANT = re.compile(
    r"torch|triton|numpy|transformers|tokenizers|nvidia|nccl|cuda|rocm|flash|xformers|vllm|sgl|octavo|zmq|ml-dtypes"
    r"|huggingface|fastapi|pydantic$|uvicorn|^ray$"
)
_SYMBOLS_PER_FILE = 30


def collect(python: str, timeout_seconds: float) -> Report:
    with ThreadPoolExecutor(len(_COMMANDS) + len(_IMPORTED_BY_SERVE) + 4) as pool:

        def inside(*probe: str) -> Future[Outcome]:
            return pool.submit(run_inside, python, probe, timeout_seconds)

        running = {name: inside(name) for name in ("torch", "packages", "octavo")}
        running |= {name: pool.submit(run_command, command, timeout_seconds) for name, command in _COMMANDS.items()}
        if running["octavo"].result().answer:
            running |= {"kernels": inside("kernels")} | {
                name: inside("dependency", name) for name in _IMPORTED_BY_SERVE
            }
        listing = running["packages"].result().answer or {}
        links = _links(listing, running["ldconfig"].result().answer or "")
        outcomes = {name: future.result() for name, future in running.items()}

    answers = {name: outcome.answer for name, outcome in outcomes.items()}
    packages = listing.get("packages", {})
    reported = (name for name in outcomes if name not in _COMMANDS or name in ("nvidia-smi", "rocm-smi", "nvcc"))
    report: Report = {
        "System Info": _system(answers, listing),
        "PyTorch Info": _torch(answers["torch"], packages),
        "Python Environment": {
            "Python version": listing.get("python", UNKNOWN),
            "Python platform": listing.get("platform", UNKNOWN),
        },
        "CUDA / GPU Info": _gpus(answers),
        "CPU Info": _cpu(answers["lscpu"]),
        "Versions of relevant libraries": _libraries(packages),
        "vLLM Info": {"vLLM Version": packages.get("vllm", {}).get("version", "N/A")},
        "Octavo Info": {"Octavo version": answers["octavo"] or "N/A", "CPU kernels": answers.get("kernels") or "N/A"},
        "Link check": links,
        "Probes": {
            "Run": str(len(outcomes)),
            "Without an answer": [
                f"[probe] {name} {outcomes[name].trouble}" for name in reported if outcomes[name].trouble
            ],
        },
        "Environment Variables": {
            "Set": [f"{name}={' '.join(value.split())[:500]}" for name, value in public_variables(os.environ).items()]
        },
    }
    scrub = Scrubber(os.environ)
    return {
        title: {
            label: scrub(value) if isinstance(value, str) else list(map(scrub, value))
            for label, value in section.items()
        }
        for title, section in report.items()
    }


def find_python(path: str) -> str:
    """The interpreter that a path, an environment's folder or a name on PATH stands for."""
    given = Path(path).expanduser()
    found = shutil.which(given / "bin" / "python" if given.is_dir() else given if os.sep in path else path)
    if found is None:
        raise ValidationError(f"--python {path!r} is no program; name an interpreter or an environment's folder.")
    return str(Path(found).absolute())  # Not resolved: a link is what makes it a virtual environment's.


def _first(pattern: str, text: str | None) -> str:
    match = re.search(pattern, text or "", re.MULTILINE)
    return match[1] if match else UNKNOWN


def _system(answers: Mapping[str, Any], listing: Mapping[str, Any]) -> Section:
    try:
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        name = platform.system()
    shared = f"{shutil.disk_usage('/dev/shm').total >> 20} MiB" if Path("/dev/shm").is_dir() else "N/A"
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return {
        "OS": f"{name} ({platform.machine()})",
        "GCC version": _first(r"^gcc (.*)", answers["gcc"]),
        "Clang version": _first(r"clang version (\S+)", answers["clang"]),
        "CMake version": _first(r"cmake (version \S+)", answers["cmake"]),
        "C compiler for Triton": "found" if any(map(shutil.which, compilers)) else "missing",
        "Python headers for Triton": {True: "found", False: "missing", None: UNKNOWN}[listing.get("python_headers")],
        "Libc version": listing.get("libc", "").strip("-") or UNKNOWN,
        "Usable cores": str(host.usable_cores()),
        "Usable memory": f"{host.total_memory_bytes() >> 20} MiB",
        "Size of /dev/shm": shared,
    }


def _torch(facts: Mapping[str, Any] | None, packages: Mapping[str, Any]) -> Section:
    if facts is None:
        return {"PyTorch version": UNKNOWN if "torch" in packages else "N/A"}
    return {
        "PyTorch version": facts["version"],
        "Is debug build": str(facts["debug"]),
        "CUDA used to build PyTorch": facts["cuda"] or "N/A",
        "ROCM used to build PyTorch": facts["hip"] or "N/A",
        "Built with the C++11 ABI": str(facts["cxx11_abi"]),
        "Architectures in PyTorch": facts["architectures"] or "N/A",
    }


def _gpus(answers: Mapping[str, Any]) -> Section:
    torch = answers["torch"] or {}
    rows = [row for line in (answers["nvidia-smi"] or "").splitlines() if len(row := line.split(", ")) == 4]
    gpus = []
    amd = [("AMD GPU", target, "") for target in cards.amd_targets()]
    for index, (name, target, mib, *_) in enumerate(rows or torch.get("gpus") or amd):
        kind = target if target.startswith("gfx") else f"compute capability {target}"
        gpus.append(f"GPU {index}: {name} ({kind}{f', {mib} MiB' * str(mib).isdigit()})")
    topology = re.sub(r"\x1b\[\d*m", "", answers["nvidia topology"] or answers["rocm-smi"] or "").partition("Legend")[0]
    try:
        rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), ".info/version").read_text(errors="replace").strip()
    except OSError:
        rocm = "N/A"
    return {
        "Is CUDA available": str(torch.get("available", "N/A")),
        "CUDA runtime version": _first(r"\bV(\d+\.\d+\.\d+)", answers["nvcc"]),
        "GPU models and configuration": gpus or "None found",
        "Nvidia driver version": rows[0][3] if rows else "N/A",
        "cuDNN version": str(torch.get("cudnn") or "N/A"),
        "ROCM Version": rocm,
        "GPU Topology": topology.expandtabs().rstrip().splitlines() or "N/A",
    }


def _cpu(lscpu: str | None) -> Section:
    if lscpu is None:
        return {"Model name": host.cpu_name(), "Flags": host.cpu_flags() or UNKNOWN}
    pairs = (line.strip().partition(":") for line in lscpu.splitlines())
    return {label: value.strip() for label, _, value in pairs if value and not label.startswith("Vulnerability")}


def _libraries(packages: Mapping[str, Any]) -> Section:
    shown = sorted(
        name for name, facts in packages.items() if _RELEVANT.search(name) or (facts["torch"] and facts["files"])
    )
    pins = (
        (name, re.fullmatch(r"torch ?\(?== ?([\w.+]+)\)?", need)) for name in shown for need in packages[name]["torch"]
    )
    return {
        "Installed": [f"[pip3] {name}=={packages[name]['version']}" for name in shown],
        "Pinned": [f"[pin] {name} needs torch=={pin[1]}" for name, pin in pins if pin and packages[name]["files"]],
    }


def _links(listing: Mapping[str, Any], ldconfig_listing: str) -> Section:
    packages = listing.get("packages", {})
    if "torch" not in packages:
        needs = (name for name, facts in packages.items() if any("extra" not in need for need in facts["torch"]))
        return {"Skipped": "torch is not installed", "Required by": [f"[needs torch] {name}" for name in sorted(needs)]}
    try:
        from octavo.doctor.live.linking import Loader, check_packages
    except ImportError:
        return {"Skipped": "pyelftools does not import"}

    loader = Loader(Path(listing["executable"]), os.environ.get("LD_LIBRARY_PATH", ""), ldconfig_listing)
    files = {name: list(map(Path, facts["files"])) for name, facts in packages.items()}
    results = check_packages(loader, files, sorted(name for name, facts in packages.items() if facts["torch"]))
    lines = []
    for (package, path), lacks in results.items():
        for lack in lacks[:_SYMBOLS_PER_FILE]:
            where = f" in {lack.library}" if lack.library else ""
            lines.append(f"[link] {package} {path.name} lacks {lack.kind} {lack.name}{where}")
        if len(lacks) > _SYMBOLS_PER_FILE:
            lines.append(f"... and {len(lacks) - _SYMBOLS_PER_FILE} more in {path.name}")
    return {"Files checked": str(len(results)), "Nothing will provide": lines}


# Each probe runs in a process of its own, so the report goes on if it crashes or hangs.

_MAX_OUTPUT_BYTES = 16 << 20
_DYING_SECONDS = 1.0


@dataclass(frozen=True)
class Outcome:
    answer: Any = None
    trouble: str | None = None
    """Opens with failed, crashed or hung. A program that is not installed gives neither this nor an answer."""


def run_command(command: Sequence[str], timeout_seconds: float) -> Outcome:
    # Files, not pipes: a child that the probe leaves behind would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=os.environ | {"LC_ALL": "C.UTF-8"},
            )
        except FileNotFoundError:
            return Outcome()
        except OSError as error:
            return Outcome(trouble=f"failed: {error.strerror}")
        try:
            status = process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver never dies.
                process.wait(_DYING_SECONDS)
            return Outcome(trouble=f"hung: no answer in {timeout_seconds:g} s")
        if status < 0:
            return Outcome(trouble=f"crashed: {signal.strsignal(-status)}")
        if status > 0:
            return Outcome(trouble=f"failed: {_last_error(_tail(errors) or _tail(output)) or f'exit status {status}'}")
        return Outcome(_tail(output))


def run_inside(python: str, probe: Sequence[str], timeout_seconds: float) -> Outcome:
    """Call a function of inside.py in the given Python."""
    source = (Path(__file__).parent / "inside.py").read_text(encoding="utf-8")
    outcome = run_command([python, "-c", source, *probe], timeout_seconds)
    if outcome.trouble:
        return outcome
    try:
        return Outcome(json.loads((outcome.answer or "").rpartition("\n")[2])["answer"])
    except (ValueError, KeyError, TypeError):
        return Outcome(trouble="failed: it ended without an answer")


def _tail(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES, 0))
    return file.read().decode(errors="replace").strip("\n")


def _last_error(text: str) -> str:
    """A traceback's exceptions with what follows each, or else the end of the text."""
    tail = text[-8000:]
    messages = re.findall(r"^[\w.]*(?:Error|Exception): .*(?:\n(?!Traceback|During|The above).*)*", tail, re.MULTILINE)
    return " ".join(" ".join(message[-600:] for message in messages[:3] or [tail]).split())
