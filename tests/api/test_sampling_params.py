import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

import octavo
from octavo import SamplingParams, ValidationError

NOT_FINITE = [math.nan, math.inf, -math.inf, 10**400, "1", True, None]
WRONG = {
    "n": [0, 16385, 10**8, 10**5000, 1.0, True, None],
    "temperature": [-0.1, 2.01, *NOT_FINITE],
    "top_p": [0, 1.01, *NOT_FINITE],
    "min_p": [-0.1, 1.01, *NOT_FINITE],
    "presence_penalty": [-2.1, 2.1, *NOT_FINITE],
    "frequency_penalty": [-2.1, 2.1, *NOT_FINITE],
    "repetition_penalty": [0, -1, *NOT_FINITE],
    "top_k": [-2, 1.5, "5"],
    "seed": [2**63, 2**64, -(2**63) - 1, 0.5],
    "max_tokens": [-1, 2.0],
    "min_tokens": [-1, 17],
    "logprobs": [-2, 1.5],
    "prompt_logprobs": [-2, "1"],
    "stop": ["", [""], [3], 3, ["\ud800"], ["x"] * 1025],
    "stop_token_ids": [[-1], [1.0], 5, "12", range(129), itertools.count()],
    "allowed_token_ids": [[], [-1], range(1025)],
    "bad_words": ["word", [""], ["x"] * 129, ["x" * 1025]],
    "logit_bias": [{"x": 1}, {-1: 1}, {1: math.nan}, {1: "2"}, [1], dict.fromkeys(range(1025), 1)],
    "truncate_prompt_tokens": [0, -2],
    "truncation_side": ["middle"],
    "ignore_eos": ["false", None],
    "output_kind": ["delta"],
    "best_of": [2],
    "structured_outputs": [{"regex": "a"}],
    "guided_decoding": [object()],
    "use_beam_search": [True],
    "logits_processors": [[print]],
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_value_is_refused_by_name(name):
    for value in WRONG[name]:
        with pytest.raises(ValidationError, match=name) as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name
        assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"temperature": 0, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "n": 3}, {"top_k": 0, "top_p": 1, "min_p": 0}),
        ({"temperature": 1e-9}, {"temperature": 0.01}),
        ({"seed": -1}, {"seed": None}),
        ({"seed": np.int64(7), "top_p": np.float32(0.5)}, {"seed": 7, "top_p": 0.5}),
        ({"stop": "end"}, {"stop": ["end"]}),
        ({"stop": tuple("abcde")}, {"stop": list("abcde")}),
        ({"logit_bias": {"5": 1000, 6: -1000}}, {"logit_bias": {5: 100, 6: -100}}),
        ({"max_tokens": None, "min_tokens": 99, "logprobs": True}, {"min_tokens": 99, "logprobs": 1}),
        ({"max_tokens": 0, "temperature": 2, "top_k": -1, "presence_penalty": -2}, {"max_tokens": 0}),
    ],
)
def test_values_are_normalised(given, expected):
    params = SamplingParams(**given)
    assert {name: getattr(params, name) for name in expected} == expected


def test_stop_strings_need_text():
    with pytest.raises(ValidationError, match="detokenize"):
        SamplingParams(stop="x", detokenize=False)


def test_a_clone_is_independent_and_checked_afresh():
    params = SamplingParams(stop=["a"])
    params.clone().stop.append("b")
    assert params.stop == ["a"]
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        params.clone()


def test_every_export_resolves():
    for name in octavo.__all__:
        assert getattr(octavo, name)
    with pytest.raises(AttributeError):
        _ = octavo.Missing


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, octavo.sampling_params; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "octavo" in loaded
    assert not {"numpy", "tokenizers", "jinja2", "rich", "asyncio", "huggingface_hub"} & set(loaded)
