"""A model split among ranks: what each of them holds, and how it computes its part."""
