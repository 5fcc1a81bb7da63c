"""Two nodes for tests on a server, which loads this file from its custom_nodes."""

import gc
import json
import zlib

import comfy.model_base
import psutil
import torch


class RandomText:
    """Stands in for a text encoder. Each word is a token, and the same text gives the same numbers."""

    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING",), "width": ("INT",), "pooled": ("INT",)}}

    def run(self, text, width, pooled):
        rng = torch.Generator().manual_seed(zlib.crc32(text.encode()))
        tokens = torch.randn(1, len(text.split()) + 2, width, generator=rng)
        return ([[tokens, {"pooled_output": torch.randn(1, pooled, generator=rng)}]],)


class Memory:
    """What the server holds. Queue it alone, so that ComfyUI's cache lets go of the prompt before."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"turn": ("INT",)}, "optional": {"model": ("MODEL",)}}

    def run(self, turn, model=None):
        gc.collect()
        alive = gc.get_objects()
        tensors = [each for each in alive if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu]
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        process = psutil.Process()
        held = {
            "resident": process.memory_info().rss,
            "tensor_bytes": sum(storages.values()),
            "objects": len(alive),
            "models": sum(issubclass(type(each), comfy.model_base.BaseModel) for each in alive),
            "threads": process.num_threads(),
            "files": len(process.open_files()),
        }
        return {"ui": {"text": [json.dumps(held)]}}


NODE_CLASS_MAPPINGS = {"RandomText": RandomText, "Memory": Memory}
