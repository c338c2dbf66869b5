"""Looks at a live environment, from outside: nothing of it is imported into this process."""
