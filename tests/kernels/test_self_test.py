import pytest

from octavo.backends.cache_formats import FLOAT16, FP8, FP8_E5M2, INT8
from octavo.backends.cpu.library import Library
from octavo.backends.cpu.self_test import self_test
from octavo.core.errors import StartupError


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("op", "named"),
    [
        ("linear", "products"),
        ("rms_norm", "norm"),
        ("write_cache", "attention"),
        ("encoder_attention", "encoder's attention"),
        ("delta_rule", "delta rule"),
        ("score", "logprobs"),
    ],
)
def test_sound_kernels_pass_and_a_broken_one_is_named(make_backend, monkeypatch, op, named, exact):
    library = make_backend().library
    self_test(library, exact=exact)
    monkeypatch.setattr(library, "call", lambda name, arguments: name == op or Library.call(library, name, arguments))
    with pytest.raises(StartupError, match=f"failed their self-test on .*{named}"):
        self_test(library, exact=exact)


@pytest.mark.parametrize("dtype", [FLOAT16, FP8, FP8_E5M2, INT8], ids=str)
def test_the_chosen_type_of_cache_is_tested(make_backend, monkeypatch, dtype):
    library = make_backend().library
    self_test(library, exact=True, cache_dtype=dtype)
    monkeypatch.setattr(
        library, "call", lambda name, given: name == "write_cache" or Library.call(library, name, given)
    )
    with pytest.raises(StartupError, match="failed their self-test on attention"):
        self_test(library, exact=True, cache_dtype=dtype)
