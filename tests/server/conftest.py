"""Two servers that the tests share. Neither may log a traceback, whatever it is sent."""

import pytest

from tests.support.server_process import ServerProcess

TEMPLATE = (
    "{{ greeting }}|{{ enable_thinking }}|{{ reasoning_effort }}"
    "|{{ (tools or []) | map(attribute='function.name') | join }}"
    "|{{ (documents or []) | length }}|{% for message in messages %}{{ message.content }}{% endfor %}"
)


@pytest.fixture(scope="session")
def server(smollm):
    """The real model, behind a key."""
    flags = ["--max-model-len", "8K", "--max-num-seqs", "8", "--enable-prompt-tokens-details"]
    with ServerProcess(smollm, *flags, key="sesame") as process:
        yield process.ready()
        assert "Traceback" not in process.log


@pytest.fixture(scope="session")
def flagged(tiny_model):
    """A tiny model, with the server's other flags turned away from their defaults."""
    flags = f"""--served-model-name first second --max-model-len 256 --scheduling-policy priority
        --default-chat-template-kwargs.greeting hi --trust-request-chat-template --chat-template-content-format string
        --enable-force-include-usage --return-tokens-as-token-ids --logprobs-mode processed_logprobs
        --enable-log-requests --max-log-len 5 --disable-uvicorn-access-log --disable-log-stats
        --override-generation-config {'{"temperature":0,"max_new_tokens":5}'}"""
    with ServerProcess(tiny_model("llama"), *flags.split(), "--chat-template", TEMPLATE) as process:
        yield process.ready()
        assert "Traceback" not in process.log


@pytest.fixture(scope="session")
def oracle(smollm):
    """The tokenizer of both servers, straight from its library."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(smollm, "tokenizer.json", local_files_only=True))
