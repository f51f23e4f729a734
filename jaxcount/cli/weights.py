"""The commands that translate weights: `convert` and `export`."""

import argparse
from pathlib import Path

import jaxcount
from jaxcount.cli.common import add_allow_code_argument, get_keywords, positive_number, print_json


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", type=Path, help="a .pth or safetensors file")
    parser.add_argument("out", metavar="OUT", type=Path, help="the directory to write")
    parser.add_argument(
        "--scale",
        type=positive_number,
        help="the density scale that a whole model was trained with (default: 300 for the U-Net, else 100)",
    )
    parser.add_argument("--backbone-only", action="store_true", help="ignore any decoder in the file")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in OUT")


def run_convert(arguments: argparse.Namespace) -> None:
    result = jaxcount.convert_weights(**get_keywords(arguments))
    model = result.model
    if arguments.json:
        print_json(result.to_json())
    elif result.has_decoder:
        print(f"Wrote the run {result.out}: {model.backbone} + {model.decoder}, scale {model.density_scale:g}")
    else:
        print(f"Wrote the {model.backbone} backbone. Train from it with --init {result.out}")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run directory")
    parser.add_argument("file", metavar="FILE", type=Path, help="ending in .onnx, or in .pth for the contest's models")
    parser.add_argument("--scale", type=positive_number, help="a fixed resize factor for every image, as in predict")
    parser.add_argument(
        "--resize", action="store_true", help="resize every image of the training aspect ratio to the training size"
    )
    add_allow_code_argument(parser)
    parser.add_argument("--member", type=int, metavar="K", help="only this member of the ensemble, from 0")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE")


def run_export(arguments: argparse.Namespace) -> None:
    result = jaxcount.export_run(**get_keywords(arguments))
    if arguments.json:
        print_json(result.to_json())
    else:
        print(f"Wrote {result.file}")
