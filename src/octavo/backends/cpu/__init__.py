"""The CPU back end: C kernels behind a plain C interface, one build for each instruction set."""
