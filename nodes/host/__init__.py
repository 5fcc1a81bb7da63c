"""The adapter to ComfyUI's patcher, loaders and wrappers."""
