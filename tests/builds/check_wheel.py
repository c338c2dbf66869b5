"""Run in an environment where Octavo is installed: self-tests every variant that this processor supports."""

from contextlib import closing

from octavo.backends.cpu import build
from octavo.backends.cpu.library import Library, supported_variants
from octavo.backends.cpu.self_test import self_test

missing = [variant.name for variant in build.variants() if not (build.LIBRARIES / build.library_name(variant)).exists()]
assert not missing, f"the install lacks {missing}"
for variant in supported_variants():
    with closing(Library(variant, 2)) as library:
        for exact in (False, True):
            self_test(library, exact=exact)
    print(variant.name, "passes")
