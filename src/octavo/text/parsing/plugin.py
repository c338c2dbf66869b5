"""--tool-parser-plugin: a Python file that describes more formats of tool calls."""

import runpy
from collections.abc import Mapping
from functools import cache

from octavo.core.errors import ValidationError
from octavo.text.parsing.tool_formats import ToolFormat


@cache
def plugin_formats(path: str | None) -> Mapping[str, ToolFormat]:
    """The file's TOOL_FORMATS. It runs once in a process."""
    if not path:
        return {}
    try:
        formats = runpy.run_path(path).get("TOOL_FORMATS")
    except (Exception, SystemExit) as error:
        raise _refusal(path, f"failed with {error!r}") from None
    if not isinstance(formats, dict) or not all(isinstance(one, ToolFormat) for one in formats.values()):
        raise _refusal(path, "describes no formats")
    return formats


def _refusal(path: str, problem: str) -> ValidationError:
    return ValidationError(
        f"--tool-parser-plugin {path} {problem}; it must set TOOL_FORMATS to a dict from names to "
        "octavo.plugins.ToolFormat, as vLLM's own parser classes do not work here.",
        "tool_parser_plugin",
    )
