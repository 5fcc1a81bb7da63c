"""One linear layer: by default the one-row input of a modulation layer, where reading the weights takes the time."""

import peers

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.work import linear_work


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--shape", type=positive, nargs=3, default=(1, 3072, 9216), metavar=("M", "K", "N"))
    args = parser.parse_args()
    layers = 6 if args.shape[0] < 32 else 1  # in a model, a layer's weights have left the cache by its next call
    peers.compare(linear_work(tuple(args.shape), *peers.start(args), layers), args)


if __name__ == "__main__":
    main()
