"""One double and one single block of ComfyUI's Flux: float, Quench and the peers in one run."""

import peers
import torch
from common import import_host
from torch import nn

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.work import HEAD, block_work


class FluxBlocks(nn.Module):
    """On torch's own layers, which every peer accepts."""

    def __init__(self, width):
        from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock

        super().__init__()
        self.double_blocks = nn.ModuleList([DoubleStreamBlock(width, width // HEAD, 4.0, True, operations=nn)])
        self.single_blocks = nn.ModuleList([SingleStreamBlock(width, width // HEAD, operations=nn)])

    def forward(self, text, image, vector, angles):
        cos, sin = angles.float().cos(), angles.float().sin()
        turns = torch.stack([cos, -sin, sin, cos], -1).view(1, 1, *angles.shape, 2, 2)
        image, text = self.double_blocks[0](image.clone(), text.clone(), vector, turns)  # it writes into its inputs
        return self.single_blocks[0](torch.cat([text, image], 1), vector, turns)


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--tokens", type=positive, default=1024, help="of the image")
    parser.add_argument("--text-tokens", type=positive, default=256)
    parser.add_argument("--heads", type=positive, default=24, help=f"each adds {HEAD} to the width")
    args = parser.parse_args()
    device, dtype = peers.start(args)
    import_host(device)
    import comfy.ldm.flux.layers  # noqa: F401  (not while tensors are being made on the meta device)

    work = block_work(args.heads * HEAD, args.tokens, args.text_tokens, device, dtype, FluxBlocks)
    peers.compare(work, args, compiled=True)


if __name__ == "__main__":
    main()
