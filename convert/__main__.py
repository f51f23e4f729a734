"""`python -m convert SOURCE OUT`: runs `jaxcount convert`, then checks each layer against PyTorch."""

import argparse
import sys

from convert.parity import TOLERANCE, compute_layer_errors
from jaxcount.cli import Parser, run_with_error_handling, weights
from jaxcount.cli.common import print_table
from jaxcount.conversion.tensors import read_tensors
from jaxcount.errors import JaxcountError
from jaxcount.runs.manifest import RunManifest
from jaxcount.runs.transaction import load_weights


def convert_and_check(arguments: argparse.Namespace) -> None:
    weights.run_convert(arguments)
    manifest = RunManifest.read(arguments.out)
    if manifest.model.backbone != "contest":
        raise JaxcountError(f"{arguments.source}: has no reference model. Use python -m convert.backbones to check it")
    # Reading the weights back also checks their serialization.
    errors = compute_layer_errors(manifest, load_weights(arguments.out), read_tensors(arguments.source))
    print_table(["layer", "relative error"], ([name, f"{error:.1e}"] for name, error in errors.items()))
    if mismatches := [name for name, error in errors.items() if not error < TOLERANCE]:
        raise JaxcountError(
            f"{arguments.out}: differs from PyTorch by {TOLERANCE:g} or more, starting at {mismatches[0]}"
        )
    print(f"Every layer is within {TOLERANCE:g} of PyTorch.")


if __name__ == "__main__":
    parser = Parser(prog="python -m convert", description=__doc__)
    weights.add_convert_arguments(parser)
    parser.set_defaults(json=False)
    sys.exit(run_with_error_handling(lambda: convert_and_check(parser.parse_args())))
