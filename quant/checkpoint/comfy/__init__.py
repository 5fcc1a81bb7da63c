"""ComfyUI's own quantized formats."""
