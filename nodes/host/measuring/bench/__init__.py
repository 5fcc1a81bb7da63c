"""A whole step of Flux on stock ComfyUI and with Quench, for `quench bench`."""
