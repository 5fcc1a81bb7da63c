"""Run a model's blocks on several workers. The server keeps the rest, and records what the blocks must do."""
