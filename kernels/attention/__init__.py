"""Attention: one op, the kernels behind it, and the choice among them. Importing this package loads nothing."""

BACKENDS = ("auto", "sdpa", "quench", "sage", "flash", "kitchen")
