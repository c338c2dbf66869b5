# ruff: noqa: E501, RUF001
"""What sets the chat formats of DeepSeek-V3.2 and V4 apart. The models were trained on these texts: change no byte."""

from collections.abc import Mapping
from dataclasses import dataclass

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
THINK, END_THINK = "<think>", "</think>"
DSML = "｜DSML｜"


@dataclass(frozen=True)
class DeepSeekFormat:
    thinks_by_default: bool
    effort_paragraphs: Mapping[str, str]
    """What opens a thinking prompt, by `reasoning_effort`."""
    keeps_reasoning: bool
    """Whether tools, or `drop_thinking: false`, keep the reasoning of turns before the user's last."""
    part_separator: str
    """Joins the text parts of one message."""
    tools_section: str
    """Follows the system text; `{}` stands for the schemas."""
    calls_tag: str
    result: str
    results_block: str | None
    """Holds a turn's results and continues that turn. Without one, results and user messages merge into one turn."""


_V32_TOOLS = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{}
</functions>
"""

_V4_TOOLS = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""

_V4_HIGH_EFFORT = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""

_V4_MAX_EFFORT = """Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

"""

FORMATS: Mapping[str, DeepSeekFormat] = {
    "deepseek_v32": DeepSeekFormat(
        thinks_by_default=False,
        effort_paragraphs={},
        keeps_reasoning=False,
        part_separator="\n",
        tools_section=_V32_TOOLS,
        calls_tag="function_calls",
        result="<result>{}</result>",
        results_block="\n\n<function_results>\n{}\n</function_results>",
    ),
    "deepseek_v4": DeepSeekFormat(
        thinks_by_default=True,
        effort_paragraphs={"high": _V4_HIGH_EFFORT, "xhigh": _V4_HIGH_EFFORT, "max": _V4_MAX_EFFORT},
        keeps_reasoning=True,
        part_separator="\n\n",
        tools_section=_V4_TOOLS,
        calls_tag="tool_calls",
        result="<tool_result>{}</tool_result>",
        results_block=None,
    ),
}
"""By `--tokenizer-mode`, which is also the family's `model_type`."""
