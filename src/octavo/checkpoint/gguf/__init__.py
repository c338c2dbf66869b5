"""GGUF, llama.cpp's format: one file, or a few parts, with a model's config, vocabulary and weights."""
