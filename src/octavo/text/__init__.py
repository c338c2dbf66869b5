"""Everything that turns text into tokens and back."""
