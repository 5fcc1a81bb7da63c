"""The whole step of `quench bench` on the null card, where its times and errors mean nothing."""

import pytest
import torch

from support.null_card import device, on_null_card


@pytest.mark.slow
@on_null_card(gb=8)
def test_the_three_take_turns_on_their_own_kernels_and_fit_the_card():
    from comfyui_quench.nodes.host.measuring.bench import flux, step

    assert sum(shape.numel() for shape in flux.shapes(flux.Size()).values()) == 11_901_408_320  # FLUX.1-dev
    assert flux.fitting(80e9, 200e9) == (flux.Size(), "")
    for card, ram, blocks, limit in ((8e9, 64e9, 3, "card's 8.0 GB"), (24e9, 32e9, 6, "RAM"), (2e9, 8e9, 1, "card")):
        size, note = flux.fitting(card, ram)
        assert size[:3] == (3072, blocks, 2 * blocks) and limit in note

    with device.recording() as log:
        stock, theirs, ours = rows = step.measure(flux.Size(1024, 1, 1, 256, 64), torch.device("cuda", 0), 2)
    # A result here is memory that no kernel wrote.
    assert all(row["rounds"] == 2 and row["note"] in ("", "its result is not finite") for row in rows)
    assert log.count("kitchen.*int8") and any("int8" in kernel for kernel in ours["kernels"])
    assert all(row["weight_bytes"] <= row["peak_bytes"] for row in rows)
    assert max(theirs["peak_bytes"], ours["peak_bytes"]) < stock["peak_bytes"]
