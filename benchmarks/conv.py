"""3 x 3 convolutions with the channels and sizes of a Stable Diffusion UNet."""

import peers

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.work import conv_work


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--side", type=positive, default=64, help="of the image at 320 channels; half of it at 640")
    args = parser.parse_args()
    device, dtype = peers.start(args)
    for channels, side in ((320, args.side), (640, max(1, args.side // 2))):
        peers.compare(conv_work(channels, side, device, dtype), args, linear=False)


if __name__ == "__main__":
    main()
