"""Vision towers: one file a kind, built from `blocks.py`, `patches.py` and `pieces.py`."""
