"""The ops: one reference in plain PyTorch, a CPU path and a GPU path each."""
