"""A checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from octavo.core.errors import StartupError


def read_json_object(path: Path) -> dict[str, Any]:
    """The file may begin with a byte order mark, as editors on Windows leave one."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check the file and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}); repair it or download it again.") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object; repair it or download it again.")
    return value
