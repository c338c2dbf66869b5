"""Keeps secrets, and the names of the user and the machine, out of a report that is meant to be posted."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Mapping

HIDDEN = "<hidden>"

_SHOWN = re.compile(
    r"(OCTAVO|VLLM|CUDA|CUDNN|CUBLAS|NVIDIA|NVCC|NCCL|RCCL|GLOO|TORCH|PYTORCH|TRITON|FLASHINFER|ROCM|ROCR|HIP|HSA|OMP"
    r"|MKL|OPENBLAS)_\w*|TORCHINDUCTOR_\w*|LD_LIBRARY_PATH|LD_PRELOAD|CC|CXX|HF_HUB_OFFLINE",
    re.ASCII,
)
_PRIVATE_NAME = re.compile(
    r"KEY|TOKEN(?!S|IZER)|SECRET|PASS|CRED|AUTH|COOKIE|CERT|HOST|ADDR|USER|URL|URI|ENDPOINT|_IPS?\b|_ID\b"
)
_PRIVATE_TEXT = re.compile(
    r"(?<=://)[^\s'\"]+"  # all of a URL but its scheme
    r"|\b(?:hf_|sk-|ghp_|github_pat_)[\w-]{16,}"
    r"|\b(?:GPU|MIG)-[0-9a-f-]{36}"
    r"|(?<=/home/)[^/\s:]+|(?<=/Users/)[^/\s:]+"
)
_ADDRESS = re.compile(r"(?<![\w.-])\d{1,3}(?:\.\d{1,3}){3}(?![\w.])")
_COMMON_NAMES = frozenset(
    "root user admin ubuntu debian localhost linux python torch vllm octavo nvidia cuda gpu cpu amd intel conda".split()  # noqa: SIM905
)
"""They identify nobody, and hiding them would garble the report."""


def public_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that bear on serving. One that may be private shows only that it is set."""
    return {
        name: HIDDEN if _PRIVATE_NAME.search(name.upper()) else _ADDRESS.sub(HIDDEN, environ[name])
        for name in sorted(environ)
        if _SHOWN.fullmatch(name)
    }


class Scrubber:
    def __init__(self, environ: Mapping[str, str]) -> None:
        host = socket.gethostname()
        names = {
            host,
            host.partition(".")[0],
            *(environ.get(key, "") for key in ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME")),
        }
        with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
            names.add(getpass.getuser())
        words = sorted((name for name in names if len(name) > 1 and name.lower() not in _COMMON_NAMES), key=len)
        self._names = re.compile("|".join(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])" for word in words[::-1]) or "(?!)")
        self._home = re.compile(rf"(?<![\w/]){re.escape(environ.get('HOME', '').rstrip(os.sep)) or '(?!)'}(?![^/\s:])")
        is_secret = re.compile(r"KEY|TOKEN|SECRET|PASSW|CRED", re.IGNORECASE).search
        self._secrets = [value for name, value in environ.items() if is_secret(name) and len(value) >= 8]

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        text = self._names.sub(HIDDEN, _PRIVATE_TEXT.sub(HIDDEN, self._home.sub("~", text)))
        return "".join(char for char in text if char.isprintable() or char == "\n")
