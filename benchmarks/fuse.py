"""A Wan block with and without `fuse_qkv`."""

import torch
from common import import_host
from peers import parser, start
from torch import nn

from comfyui_quench import compile_blocks, quantize
from comfyui_quench.cli.bench.timing import Contender, TimingLimits, race, race_table, summarize
from comfyui_quench.cli.bench.work import Work, randomized

WIDTH, HEADS = 1536, 12  # of Wan 2.1 1.3B


class WanBlock(nn.Module):
    def __init__(self):
        import comfy.ops
        from comfy.ldm.wan.model import WanAttentionBlock

        super().__init__()
        settings = {"operations": comfy.ops.disable_weight_init}
        self.blocks = nn.ModuleList(
            [WanAttentionBlock("t2v_cross_attn", WIDTH, 8960, HEADS, operation_settings=settings)]
        )

    def forward(self, x, time, rotations, context):
        return self.blocks[0](x, time, rotations, context)


def main():
    made = parser(__doc__)
    made.add_argument("--tokens", type=int, default=1024)
    args = made.parse_args()
    device, dtype = start(args)
    dtype = torch.float32 if device.type == "cpu" else dtype
    import_host(device)
    import comfy.ldm.wan.model  # noqa: F401  (not while tensors are being made on the meta device)

    shapes = [(1, args.tokens, WIDTH), (1, 6, WIDTH), (1, args.tokens, 1, 64, 2, 2), (1, 512, WIDTH)]
    work = Work(__doc__, *randomized(WanBlock, shapes, device, dtype), 0)
    packed = quantize(work.module)
    contenders = [
        Contender(name, lambda on=on: compile_blocks(packed, fuse_qkv=on), dtype, compiled=True)
        for name, on in (("separate", False), ("fused", True))
    ]
    entries = race(contenders, work.inputs, work.expected(), TimingLimits(args.rounds, args.seconds, clock=args.clock))
    print(race_table(summarize(entries)))


if __name__ == "__main__":
    main()
