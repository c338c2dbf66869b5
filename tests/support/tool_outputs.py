# ruff: noqa: RUF001
"""The same two calls, as each family of models writes them."""

from octavo.text.parsing.tools import Tool

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "tags": {"$ref": "#/$defs/tags"}},
    "required": ["city", "days"],
    "$defs": {"tags": {"type": "array", "items": {"type": "string"}}},
}
TOOLS = [Tool("weather", WEATHER), Tool("ping", {"type": "object", "properties": {}})]
CITY = 'Zürich "<}\\'
CALLS = [("weather", {"city": CITY, "days": 3, "tags": ["]"]}), ("ping", {})]

_ARGUMENTS = r'{"city": "Zürich \"<}\\", "days": 3, "tags": ["]"]}'
_FIRST, _SECOND = f'{{"name": "weather", "arguments": {_ARGUMENTS}}}', '{"name": "ping", "arguments": {}}'
_LLAMA = f"{_FIRST}; {_SECOND}".replace('"arguments"', '"parameters"')
_QWEN = f"""<tool_call>
<function=weather>
<parameter=city>
{CITY}
</parameter>
<parameter=days>
3
</parameter>
<parameter=tags>
["]"]
</parameter>
</function>
</tool_call>
<tool_call>
<function=ping>
</function>
</tool_call>"""
_V3 = f"""<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
```json
{_ARGUMENTS}
```<｜tool▁call▁end｜>
<｜tool▁call▁begin｜>function<｜tool▁sep｜>ping
```json
{{}}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"""
_V31 = (
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_ARGUMENTS}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
)
_V4 = f"""<｜DSML｜tool_calls>
<｜DSML｜invoke name="weather">
<｜DSML｜parameter name="city" string="true">{CITY}</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>
<｜DSML｜parameter name="tags" string="false">["]"]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="ping">

</｜DSML｜invoke>
</｜DSML｜tool_calls>"""

OUTPUTS = [
    ("hermes", f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>"),
    ("qwen3_coder", _QWEN),
    ("llama3_json", _LLAMA),
    ("llama3_json", f"<|python_tag|>{_LLAMA}"),
    ("mistral", f"[TOOL_CALLS][{_FIRST}, {_SECOND}]"),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]ping[ARGS]{{}}"),
    ("granite", f"<|tool_call|>[{_FIRST}, {_SECOND}]"),
    ("deepseek_v3", _V3),
    ("deepseek_v31", _V31),
    ("deepseek_v32", _V4.replace("tool_calls", "function_calls")),
    ("deepseek_v4", _V4),
]
