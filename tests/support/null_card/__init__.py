"""A simulated NVIDIA card that accepts all work and computes nothing.

torch's CUDA back end, Inductor, Triton, dynamic VRAM and ComfyUI's sampler run for real on it. It shows control flow,
launches, allocations and the host's time. It shows no value and no kernel's speed.

    from support.null_card import device, models, on_null_card

    @on_null_card(sm=86, gb=12, flags=("--disable-dynamic-vram",))
    def test_a_steady_step_never_waits():
        model = models.with_lora(models.optimized(models.load("flux", depth=2)))
        last = models.sample(model, steps=3)[-1]  # a device.Log
        assert last.count("matmul") > 0 and last.waits == 0

    @on_null_card(host=False)  # without ComfyUI
    def test_one_launch():
        with device.recording() as log:
            torch.empty(8, device="cuda").neg()
        assert log.launches == {"aten:elementwise": 1}

Each call starts a process, which takes seconds. To share one, let a decorated function return its Logs to a fixture.
A script calls a decorated function, or `Card(...).run(function, ...)`, under `if __name__ == "__main__"`.
`device.busy`, `device.failing` and `patches.prefer` steer the card. `patches` holds every change to Quench's code.

Without `prefer`, the first candidate wins. `pinned=True` really uses RAM. `Card().server(folder)` starts the server,
with files from `models.write_sparse`. Triton's and Inductor's caches are in `quench-null-card`, in the temporary
folder. Unlike on a card, a graph's scratch memory counts only while it is captured, and tensors can still be freed
after a sticky error.
"""

from .process import Card, on_null_card

__all__ = ["Card", "on_null_card"]
