"""Compares a custom decoder with the baseline over five seeds. The default data is synthetic.

python examples/custom_decoder.py [--data DATA --backbone mobilenetv4 --crop 256 --steps 3000]
"""

import argparse
from collections.abc import Sequence

from flax import nnx
from jax import Array

import jaxcount
from jaxcount.models.layers import Conv, Level


class TwoLayers(nnx.Module):
    """Maps the coarsest of the backbone's NHWC feature maps to `outputs` channels of logits."""

    def __init__(self, levels: Sequence[Level], outputs: int, rngs: nnx.Rngs) -> None:
        self.hidden = Conv(levels[-1].channels, 32, dilation=2, rngs=rngs)
        self.out = Conv(32, outputs, 1, relu=False, rngs=rngs)

    def __call__(self, features: Sequence[Array]) -> Array:
        return self.out(self.hidden(features[-1]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="synthetic")
    parser.add_argument("--out", default="sweeps/custom_decoder")
    parser.add_argument("--backbone", default="tiny")
    parser.add_argument("--crop", type=int, default=64)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = vars(parser.parse_args(argv))
    data, output_directory = arguments.pop("data"), arguments.pop("out")

    variants = {"baseline": {"decoder": "baseline"}, "two layers": {"decoder": TwoLayers}}
    result = jaxcount.sweep(arguments | {"variants": variants}, data, output_directory)

    for variant in result.variants:
        if variant["error"]:
            raise SystemExit(f"{variant['name']}: {variant['error']}")
        print("{name}: MAE {mae:.2f} (95%: {mae_low:.2f} to {mae_high:.2f})".format(**variant))
    custom = result.variants[1]
    print(f"difference: {custom['difference']:+.2f} ({custom['verdict']}); see {result.report}")


if __name__ == "__main__":
    jaxcount.configure()
    main()
