"""Turns a step's plan into arrays, runs the model on them, and samples its tokens."""
