"""A start is mostly imports, so a plain model's start must not import what it has no use for."""

import json

from tests.support.server_process import ServerProcess

REPORT = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(sorted(sys.modules))))"
UNWANTED = (
    *("torch", "triton", "PIL", "yaml", "rich", "httpx", "llguidance", "gguf", "opentelemetry"),
    *("octavo.models.families.qwen2", "octavo.models.encoders.bert", "octavo.checkpoint.gguf.architectures"),
    *("octavo.server.protocols.anthropic", "octavo.server.protocols.responses.routes", "octavo.server.model_set"),
    *("octavo.api.engine_process.front", "octavo.models.towers.siglip"),
)


def test_a_chat_with_one_model_imports_no_other_family_format_or_protocol(tiny_model):
    with ServerProcess(tiny_model("llama"), prelude=REPORT) as server:
        server.ready().chat("Hello", max_tokens=1)
        server.process.terminate()
        assert server.wait() == 0
        imported = json.loads(server.log.splitlines()[-1])
    assert "octavo.models.families.llama" in imported and [name for name in UNWANTED if name in imported] == []
