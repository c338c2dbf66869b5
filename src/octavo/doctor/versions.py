"""Version numbers, read leniently: reports hold development builds, vendors' suffixes and drivers' numbers."""

import re
from typing import TypeAlias

Release: TypeAlias = tuple[int, ...]


def release(version: str | None) -> Release:
    """The leading numbers: (2, 7, 0) for 2.7.0.dev1+cu128, and () where there are none."""
    match = re.match(r"\d{1,9}(?:\.\d{1,9}){0,3}", version or "", re.ASCII)
    return tuple(map(int, match[0].split("."))) if match else ()


def dotted(numbers: Release) -> str:
    return ".".join(map(str, numbers))


def is_published(version: str | None) -> bool:
    """Whether this is a project's own release, not a nightly, a source build or a vendor's."""
    return bool(re.fullmatch(r"[\d.]+(?:post\d+)?(?:\+(?:cu\d+|cpu))?", version or ""))


def within(version: str | None, span: str) -> bool:
    """Whether a version lies in `low..high`, which leaves out `high`. Either end may be missing."""
    low, _, high = span.partition("..")
    numbers = (*release(version), 0, 0)
    return bool(release(version)) and release(low) <= numbers and (not high or numbers < release(high))


def cuda_tag(cuda: Release) -> str:
    """How wheels and their indexes name a CUDA version: cu128."""
    return "cu" + "".join(map(str, cuda[:2]))
