"""What a JSON schema costs: loadgen's batch of 16 users with and without one, against a server on this machine.

    python structured.py PORT TOKENIZER [ROUNDS]

Prints the output tokens per second of each run, and the ratio of the medians. The two kinds of run alternate, and
`Client` checks that each gives every token that it asked for.
"""

import json
import statistics
import sys

from loadgen import Client

USERS, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 96

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "about": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "about", "tags"],
    "additionalProperties": False,
}
# So many people that no output is complete before its tokens run out.
SCHEMA = {"type": "array", "items": PERSON, "minItems": NEW_TOKENS}
KINDS = {
    "free": {},
    "json": {"response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": SCHEMA}}},
}


def measure(client: Client, rounds: int) -> dict[str, object]:
    def rate(kind: str, users: int, new_tokens: int) -> float:
        prompts = [client.prompt(PROMPT_TOKENS) for _ in range(users)]
        return round(client.output_rate(prompts, new_tokens, **KINDS[kind]), 1)

    rate("json", 2, 8)  # The first grammar pays for indexing the vocabulary.
    rates: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for index in range(rounds):
        for kind in sorted(KINDS, reverse=index % 2 == 1):
            rates[kind].append(rate(kind, USERS, NEW_TOKENS))
    return {**rates, "ratio": round(statistics.median(rates["json"]) / statistics.median(rates["free"]), 3)}


if __name__ == "__main__":
    print(json.dumps(measure(Client(int(sys.argv[1]), sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 5)))
