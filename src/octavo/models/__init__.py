"""The model families: what each computes, in a back end's ops, and what its config.json means."""
