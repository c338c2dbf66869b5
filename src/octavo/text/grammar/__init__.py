"""Constrained output: a request's constraint becomes a grammar, and the grammar a token mask for each step."""
