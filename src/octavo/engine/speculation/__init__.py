"""The engine's side of speculation: which tokens to guess, and how many of them are worth checking."""
