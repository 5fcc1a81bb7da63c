"""How Quench Optimize chooses by measuring. Nothing here runs a model."""
