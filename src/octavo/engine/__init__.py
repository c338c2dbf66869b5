"""Sequences, the scheduler and the cache's books: integers and lists, with no arrays and no clock."""
