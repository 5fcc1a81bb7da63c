"""Formats, fitting, quantized layers and checkpoint files."""
