"""Ranks as child processes of the engine, each at the end of a socket pair."""
