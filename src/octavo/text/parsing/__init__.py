"""Reasoning and tool calls in a model's output: formats as data, one parser, and grammars from the same data."""
