"""A headless job: from a worker config and a request, through a running ComfyUI, to files. Nothing here needs torch."""
