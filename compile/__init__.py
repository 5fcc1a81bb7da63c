"""The swap, and the ways to run a block."""
