"""Make the real host offload on a machine without a GPU."""

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy_aimdo.host_buffer
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import torch

CARD = torch.device("cpu", 0)  # differs from a CPU tensor's device, so the host takes it for somewhere else


def limit_memory(monkeypatch, share):
    """From now on the host keeps only this share of a model resident. Only the budget is simulated."""
    load = management.LoadedModel.model_load

    def limited(self, lowvram_model_memory=0, force_patch_weights=False):
        budget = share * self.model.model_size() - self.model.loaded_size()
        return load(self, budget or 0.1, force_patch_weights)

    monkeypatch.setattr(management.LoadedModel, "model_load", limited)


class SimulatedPaging:
    """Stands in for comfy-aimdo's native library and the card; the patcher and the casts are the host's own.

    A fault succeeds while the resident pages fit in `capacity` bytes. Evicted pages are filled with garbage.
    """

    def __init__(self, monkeypatch):
        self.capacity, self.resident, self.pinned, self.faults = float("inf"), {}, set(), 0
        paging = self

        class Vbar:
            def __init__(self, size, device):
                self.end = 0

            def alloc(self, size):
                self.end += size
                return (self, self.end - size, size)

            def loaded_size(self):
                return sum(page[2] for page in paging.resident if page[0] is self)

            def free_memory(self, size):
                freed = self.loaded_size()
                paging.evict()
                return freed

            def prioritize(self):
                pass

        class HostBuffer:
            size = 0

            def __init__(self, *args):
                pass

        cast, is_cpu = comfy.ops.cast_bias_weight, management.is_device_cpu

        def cast_to_card(layer, input=None, dtype=None, device=None, *args, **kwargs):
            return cast(layer, input, dtype, CARD if hasattr(layer, "_v") else device, *args, **kwargs)

        for module, name, value in (
            (comfy_aimdo.model_vbar, "ModelVBAR", Vbar),
            (comfy_aimdo.model_vbar, "vbar_fault", self.fault),
            (comfy_aimdo.model_vbar, "vbar_unpin", self.pinned.discard),
            (comfy_aimdo.model_vbar, "vbar_signature_compare", lambda a, b: a is not None and a is b),
            (comfy_aimdo.torch, "aimdo_to_tensor", lambda page, device: self.resident[page]),
            (comfy_aimdo.host_buffer, "HostBuffer", HostBuffer),
            (comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcherDynamic),
            (comfy.ops, "cast_bias_weight", cast_to_card),
            (management, "is_device_cpu", lambda device: device != CARD and is_cpu(device)),
            (management.args, "disable_pinned_memory", True),
        ):
            monkeypatch.setattr(module, name, value)

    def fault(self, page):
        self.faults += 1
        if page not in self.resident:
            if sum(other[2] for other in self.resident) + page[2] > self.capacity:
                return None
            self.resident[page] = torch.full((page[2],), 0x7F, dtype=torch.uint8)
        self.pinned.add(page)
        return self.resident[page]

    def evict(self):
        for memory in self.resident.values():
            memory.fill_(0x7F)
        self.resident.clear()

    def dynamic(self, patcher):
        management.archive_model_dtypes(patcher.model)
        return comfy.model_patcher.ModelPatcherDynamic(patcher.model, CARD, patcher.offload_device)
