"""The `quench` command."""
