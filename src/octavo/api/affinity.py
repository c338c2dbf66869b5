"""VLLM_CPU_OMP_THREADS_BIND. Threads inherit their maker's processors, so binding the start binds the engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.core.errors import SettingError


@contextmanager
def on_chosen_processors() -> Iterator[None]:
    text = os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "").strip()
    if text in ("", "auto", "all", "nobind"):
        yield
        return
    if not hasattr(os, "sched_setaffinity"):
        raise SettingError("VLLM_CPU_OMP_THREADS_BIND works only on Linux; unset it.")
    usual = os.sched_getaffinity(0)
    try:
        spans = [part.split("-", 1) for part in text.partition("|")[0].split(",")]  # Bars separate ranks.
        os.sched_setaffinity(0, {cpu for cpu in usual for span in spans if int(span[0]) <= cpu <= int(span[-1])})
    except (ValueError, OSError):
        raise SettingError(
            f"VLLM_CPU_OMP_THREADS_BIND is {text!r}; set it to auto, or to some of the processors "
            f"{min(usual)}-{max(usual)}, as in 0-3,8."
        ) from None
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)
