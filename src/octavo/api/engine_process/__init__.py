"""The engine in a process of its own, where HTTP, templates and detokenising cannot hold up a step through the GIL.

`front.py` stands in for `Engine` on this side, `program.py` is the other process, and `wire.py` is what passes between.
"""
