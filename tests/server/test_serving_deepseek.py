import json

from tests.support.chat_servers import FUNCTIONS
from tests.support.server_process import ServerProcess


def test_v4_is_served_with_default_flags(tiny_model):
    with ServerProcess(tiny_model("deepseek_v4")) as server:
        client = server.ready().client
        request = {
            "model": client.models.list().data[0].id,
            "messages": [{"role": "user", "content": "Count: " + "one two three " * 250}],
            "max_tokens": 6,
            "temperature": 0,
            "logprobs": True,
        }
        cold, warm = (client.chat.completions.create(**request) for _ in range(2))
        assert cold.usage.completion_tokens == 6
        assert warm.choices == cold.choices
        assert server.metric("prefix_cache_hits_total") >= 512

        assert "tools: deepseek_v4; reasoning: deepseek_v4" in server.log
        assert cold.choices[0].message.reasoning and cold.choices[0].message.content is None
        tools, named = [{"type": "function", "function": FUNCTIONS[0]}], {"function": {"name": "set_level"}}
        message = server.chat("Go", tools=tools, tool_choice=named, thinking_token_budget=3)["choices"][0]["message"]
        assert message["reasoning"] and message["content"] == ""
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"level": 7}
        assert "Traceback" not in server.log
