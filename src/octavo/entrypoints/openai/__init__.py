"""The import path that scripts written for vLLM use."""
