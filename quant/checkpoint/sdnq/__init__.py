"""SDNQ checkpoints."""
