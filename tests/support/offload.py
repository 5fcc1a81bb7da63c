"""Make the real host offload on a machine without a GPU."""

import ctypes

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import comfy_aimdo.host_buffer
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import torch

from comfyui_quench.nodes.host.call.residency import Residency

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
        self.serials, paging = {}, self

        class Vbar:
            def __init__(self, size, device):
                self.end = 0

            def alloc(self, size):
                self.end += size
                return (self, self.end - size, size)

            def fault(self, offset, size):
                return paging.fault((self, offset, size))

            def unpin(self, offset, size):
                paging.pinned.discard((self, offset, size))

            def loaded_size(self):
                return sum(page[2] for page in paging.resident if page[0] is self)

            def free_memory(self, size):
                freed = min(self.loaded_size(), int(size))  # the native library takes an integer
                paging.evict(self)
                return freed

            def prioritize(self):
                pass

        class HostBuffer:
            size = 0

            def __init__(self, *args):
                pass

        cast, is_cpu = comfy.ops.cast_bias_weight, management.is_device_cpu

        holding = Residency.holding

        def card_of(layer):
            """The threads of two cards share no stream and no buffer."""
            others = (each for each in management.current_loaded_models if each.model and each.device.index)
            return next((each.device for each in others if layer in each.model.model.modules()), CARD)

        def cast_to_card(layer, input=None, dtype=None, device=None, *args, **kwargs):
            return cast(layer, input, dtype, card_of(layer) if hasattr(layer, "_v") else device, *args, **kwargs)

        for module, name, value in (
            (comfy_aimdo.model_vbar, "ModelVBAR", Vbar),
            (comfy_aimdo.torch, "aimdo_to_tensor", lambda page, device: self.resident[page]),
            (comfy_aimdo.host_buffer, "HostBuffer", HostBuffer),
            (comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcherDynamic),
            (comfy.ops, "cast_bias_weight", cast_to_card),
            (Residency, "holding", lambda residency, _, *args: holding(residency, CARD, *args)),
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
            self.serials[page] = self.faults
        self.pinned.add(page)
        return (ctypes.c_uint32 * 1)(self.serials[page])

    def evict(self, vbar=None):
        for page in [page for page in self.resident if vbar in (None, page[0])]:
            self.resident.pop(page).fill_(0x7F)
            del self.serials[page]

    def dynamic(self, patcher):
        management.archive_model_dtypes(patcher.model)
        return comfy.model_patcher.ModelPatcherDynamic(patcher.model, CARD, patcher.offload_device)


class Stream:
    """A queue on the simulated card. `clock` is when its last work ends; an event is such a time."""

    def __init__(self, processor=None):
        self.clock, self.processor = 0.0, processor

    def synchronize(self):
        self.processor.wait_stream(self)

    def wait_stream(self, other):
        self.wait_event(other.clock)

    def wait_event(self, event):
        self.clock = max(self.clock, event)

    def record_event(self):
        return self.clock

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


class SimulatedStreams:
    """The card's streams, as clocks. Work is really done at once; the clocks say when a card would have done it.

    A block takes 1, and a transfer `seconds_per_byte`, one at a time. `hazards` lists what a card would get wrong: a
    block that runs before its weights arrive, a buffer that is overwritten while a block still reads it, or RAM that is
    overwritten before a transfer has read it. Unless RAM can be `pinned`, the processor waits for each transfer.
    """

    def __init__(self, monkeypatch, network, seconds_per_byte, pinned=True):
        from comfyui_quench.compile.blocks import find_blocks

        self.processor, self.link, self.hazards = Stream(), Stream(), []
        self.compute, sent_until, write = Stream(self.processor), {}, comfy.utils.copy_to_param
        self.buffers, self.arrival, self.last_read, self.bytes_moved = {}, {}, {}, 0
        copy, cast_buffers = management.cast_to_gathered, {}

        def transfer(tensors, buffer, non_blocking=False, stream=None, r2=None):
            buffer, stream = r2 if buffer is None else buffer, stream or self.compute
            address = buffer.untyped_storage().data_ptr()
            self.link.wait_event(max(stream.clock, self.processor.clock))
            if self.link.clock < self.last_read.get(address, 0):
                self.hazards.append("overwritten")
            size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
            stream.clock = self.link.clock = self.arrival[address] = self.link.clock + size * seconds_per_byte
            self.buffers[address], self.bytes_moved = buffer.untyped_storage(), self.bytes_moved + size
            sent_until.update({_address(tensor): stream.clock for tensor in tensors if tensor is not None})
            if not pinned:
                stream.synchronize()
            copy(tensors, buffer)

        def overwrite(model, key, value):
            if sent_until.get(_address(comfy.utils.get_attr(model, key)), 0) > self.processor.clock:
                self.hazards.append("changed in RAM")
            write(model, key, value)

        def timed(forward):
            def run(block, *args, **kwargs):
                self.compute.wait_stream(self.processor)
                held = list(block.parameters())
                held += [vars(layer).get("_prefetch", {}).get("xfer_dest") for layer in block.modules()]
                read = {_address(tensor) for tensor in held if tensor is not None}
                if any(self.arrival.get(address, 0) > self.compute.clock for address in read):
                    self.hazards.append("too early")
                self.compute.clock += 1
                self.last_read |= dict.fromkeys(read, self.compute.clock)
                return forward(block, *args, **kwargs)

            return run

        class CastBuffer:
            def __init__(self):
                self.memory = torch.empty(1 << 24, dtype=torch.uint8)

            def get(self, size, offset):
                return self.memory[offset : offset + size]

        view = comfy_aimdo.torch.aimdo_to_tensor
        for module, name, value in (
            (management, "NUM_STREAMS", 2),
            (management, "STREAMS", {CARD: [Stream(self.processor), Stream(self.processor)]}),
            (management, "pin_memory", lambda tensor: pinned),
            (comfy.utils, "copy_to_param", overwrite),
            (management, "current_stream", lambda device: self.compute),
            (management, "cast_to_gathered", transfer),
            (management, "get_aimdo_cast_buffer", lambda stream, _: cast_buffers.setdefault(stream, CastBuffer())),
            (comfy_aimdo.torch, "aimdo_to_tensor", lambda at, device: at if torch.is_tensor(at) else view(at, device)),
            *((kind, "forward", timed(kind.forward)) for kind in set(map(type, find_blocks(network).values()))),
        ):
            monkeypatch.setattr(module, name, value)


def _address(tensor):
    return getattr(tensor, "_qdata", tensor).untyped_storage().data_ptr()


def on_card(patcher):
    return comfy.model_patcher.ModelPatcher(patcher.model, CARD, patcher.offload_device)
