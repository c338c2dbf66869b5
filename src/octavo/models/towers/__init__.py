"""Vision towers: one file a kind, built from `blocks.py` and `patches.py`."""
