"""Saved packages: a block's graph, built ahead of time with its weights as arguments, so a restart compiles nothing."""
