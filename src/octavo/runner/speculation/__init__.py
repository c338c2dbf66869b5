"""The runner's side of speculation: checking drafts, and making them with a draft model or an MTP layer."""
