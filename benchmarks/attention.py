"""Attention backends against PyTorch's: their speed, or with --vit the error on a trained model's own inputs."""

import functools
import os
from unittest import mock

import peers
import torch
import torch.nn.functional as F

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.attention import measure, shapes
from comfyui_quench.cli.bench.timing import Contender, TimingLimits, race, race_table, summarize, table
from comfyui_quench.cli.bench.work import block_work, quantized
from comfyui_quench.kernels.attention import trials
from comfyui_quench.kernels.attention.choice import KERNELS, probe
from comfyui_quench.kernels.attention.kernel import Inputs
from comfyui_quench.kernels.attention.ops import attention
from comfyui_quench.kernels.attention.pytorch import sdpa


class OnQuench(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        def attend(q, k, v):
            return attention(q, k, v, None, None, "quench", False).transpose(1, 2)

        with mock.patch.object(F, "scaled_dot_product_attention", attend):
            return self.module(*inputs)


def speed(args, device, dtype):
    limits, gpu = TimingLimits(args.rounds, min(args.seconds, 10), clock=args.clock), device.type != "cpu"
    for shape in [*shapes(device, False), (10, 4096, 77, 64) if not gpu else (12, 32760, 32760, 128)]:
        found = measure(shape, device, dtype, limits)
        print(f"\n{found['title']}\n\n{race_table(found['results'])}", flush=True)
    work = block_work(args.width, *((4096, 512) if gpu else (1024, 256)), device, dtype)
    int8 = functools.cache(lambda: quantized(work, "int8"))
    contenders = [Contender("int8, sdpa", int8, dtype), Contender("int8, quench", lambda: OnQuench(int8()), dtype)]
    if not gpu:  # so that emulated bfloat16 attention does not flatter the gain
        contenders = [each._replace(dtype=torch.float32) for each in contenders]
        int8().float()
    rows = summarize(race(contenders, work.inputs, work.expected(), limits._replace(seconds=args.seconds)))
    print(f"\n{work.title}\n\n{race_table(rows)}")


@torch.no_grad()
def vit_inputs(side=384):
    """Each layer's queries, keys and values for matplotlib's sample photograph."""
    import numpy
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from transformers import ViTModel

    model = ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False, attn_implementation="sdpa")
    pixels = torch.from_numpy(numpy.array(Image.open(get_sample_data("grace_hopper.jpg")).resize((side, side))))
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as calls:
        model.eval()(pixels.permute(2, 0, 1)[None] / 127.5 - 1, interpolate_pos_encoding=True)
    return [Inputs(*call.args[:3], None, call.args[0].shape[3] ** -0.5) for call in calls.call_args_list]


def errors(device):
    wide = torch.float32 if device.type == "cpu" else torch.float16
    kernels = {"sdpa, bf16": (sdpa, torch.bfloat16)}
    kernels |= {kernel.name: (kernel, wide) for backend in KERNELS if (kernel := probe(device, backend).kernel)}
    if os.environ.get("TRITON_INTERPRET") == "1":
        from comfyui_quench.kernels.attention.flash import AttentionTile, attend

        kernels["int8_triton"] = (
            functools.partial(attend, tile=AttentionTile(256, 128, 8, 1), half_sums=True),
            torch.float16,
        )
    normal = trials.made_up(torch.device("cpu"), torch.float32, 2, 2, 512, 512, 128)
    sets = {"ViT, worst of 12 layers": vit_inputs()}
    sets |= {f"normal, scores spread {n}": [normal._replace(q=normal.q * n)] for n in (1, 3, 8)}
    rows = []
    for name, (kernel, dtype) in kernels.items():
        found = (
            max(trials.error(kernel(Inputs(*(t.to(device, dtype) for t in x[:3]), *x[3:])), x) for x in cases)
            for cases in sets.values()
        )
        rows.append([name, *(f"{error:.2%}" for error in found)])
    print(f"\n{table(['', *sets], rows)}")


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--width", type=positive, default=3072, help="of the blocks")
    parser.add_argument("--vit", action="store_true", help="with TRITON_INTERPRET=1, a CPU runs the GPU kernel too")
    args = parser.parse_args()
    device, dtype = peers.start(args)
    errors(device) if args.vit else speed(args, device, dtype)


if __name__ == "__main__":
    main()
