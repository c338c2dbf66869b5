"""The ways in which AWQ, GPTQ and compressed-tensors spell a quantised weight, read without any rounding."""
