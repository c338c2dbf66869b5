"""`make test-gpu` and `make bench-gpu` take a Python that has torch's and transformers' packages, and not Octavo's."""

import subprocess
import sys

from octavo import LLM
from tests.support.generation import greedy
from tests.support.tiny_models import write_tiny_model

ABSENT = ["array_api_compat", "elftools", "fastapi", "httptools", "llguidance", "prometheus_client", "pydantic"]
ABSENT += ["starlette", "uvicorn", "uvloop"]
SCRIPT = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))
from octavo import LLM, SamplingParams
llm = LLM(sys.argv[1], backend="portable", dtype="float32", skip_tokenizer_init=True)
params = SamplingParams(temperature=0, max_tokens=3)
print(list(llm.generate([5, 6, 7], params, use_tqdm=False)[0].outputs[0].token_ids))
"""


def test_the_engine_and_the_portable_back_end_need_none_of_the_others(tmp_path):
    model = write_tiny_model(tmp_path, "llama", vocab_size=101)
    [output] = LLM(model, dtype="float32", skip_tokenizer_init=True).generate([5, 6, 7], greedy(3), use_tqdm=False)
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, model], text=True)
    assert printed.splitlines()[-1] == str(list(output.outputs[0].token_ids))
