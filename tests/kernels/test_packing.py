import numpy as np
import pytest
import torch

from comfyui_quench.kernels.packing import fields, pack, row_bytes, unpack


@pytest.mark.parametrize("columns", [1, 8, 37, 128])
@pytest.mark.parametrize("bits", range(1, 17))
def test_layout_matches_its_description_and_round_trips(bits, columns):
    codes = torch.randint(0, 2**bits, (5, columns), dtype=torch.int32)
    packed = pack(codes, bits)
    assert packed.shape == (5, row_bytes(columns, bits))
    assert packed.shape[1] * 8 < (columns + 8) * bits

    padded = np.pad(codes.numpy(), ((0, 0), (0, 0 if bits % 8 == 0 else -columns % 8)))
    expected, shift = [], 0
    for width in fields(bits):
        stream = (padded[:, :, None] >> np.arange(shift, shift + width)) & 1
        expected.append(np.packbits(stream.reshape(5, -1).astype(np.uint8), axis=1, bitorder="little"))
        shift += width
    assert np.array_equal(packed.numpy(), np.concatenate(expected, axis=1))
    assert torch.equal(unpack(packed, bits, columns).int(), codes)
    assert np.array_equal(packed.numpy(), np.concatenate(expected, axis=1)), "unpacking wrote into its input"
