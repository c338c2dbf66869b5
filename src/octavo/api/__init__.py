"""The Python API: prompts and sampling parameters go in, outputs come out."""
