"""Explains why `octavo serve` did not start, from the exception and what this process knows. It runs no probe."""

import platform
import traceback

from octavo.doctor.diagnosis import apply_rules
from octavo.doctor.environment import Environment
from octavo.doctor.findings import format_findings
from octavo.doctor.paste import Paste


def explain(error: BaseException) -> str:
    """The findings that the error proves, as text; empty if it proves none."""
    env = Environment(python=platform.python_version(), glibc=platform.libc_ver()[1] or None)
    findings = apply_rules(env, Paste("".join(traceback.format_exception(error))))
    return format_findings([finding for finding in findings if finding.observed])
