"""The options that the training commands share."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import jaxcount
from jaxcount.cli.common import add_allow_code_argument
from jaxcount.config.options import RunOptions
from jaxcount.config.presets import PRESETS
from jaxcount.config.training import TrainConfig

log = logging.getLogger(__name__)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run directory (default: a new one in runs/)")
    parser.add_argument("--preset", choices=PRESETS, help="default: fast, or demo for the synthetic data")
    parser.add_argument("--resume", action="store_true", help="continue the run that this command started")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the run in --out, unless --resume can continue it"
    )
    parser.add_argument("--tensorboard", action="store_true", help="write TensorBoard events to RUN/tensorboard")
    group = parser.add_argument_group("several hosts", "Run the same command on each, with its own --host.")
    group.add_argument("--coordinator", metavar="ADDRESS:PORT", help="the address on which host 0 listens")
    group.add_argument("--hosts", type=int, metavar="N", help="the number of hosts")
    group.add_argument("--host", type=int, metavar="K", help="this host's index, from 0; host 0 writes the run")


def add_config_options(parser: argparse.ArgumentParser, config_class: type[TrainConfig]) -> None:
    """Adds an option for each field of `config_class`."""
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of the settings below")
    add_allow_code_argument(parser)
    group = parser.add_argument_group("settings", "These override the file, which overrides the preset.")
    for name, field in config_class.model_fields.items():
        keywords: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            keywords = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is Literal:
            keywords = {"choices": get_args(field.annotation)}
        if name not in config_class.UNUSED:
            description = field.description or TrainConfig.model_fields[name].description
            group.add_argument(f"--{name.replace('_', '-')}", help=description, **keywords)


def parse_run_options(arguments: argparse.Namespace, config_class: type[TrainConfig]) -> RunOptions:
    values = vars(arguments)
    return RunOptions.from_arguments(
        arguments.data,
        arguments.out,
        {name: values.get(name) for name in config_class.model_fields},
        {name: values.get(name, False) for name in ("resume", "overwrite", "allow_code", "tensorboard")},
        config_class,
        preset=values.get("preset"),
        config=arguments.config,
        start_time=arguments.started,
    )


@contextmanager
def start_resumable_run(arguments: argparse.Namespace) -> Iterator[None]:
    """Configures JAX and joins the hosts. After Ctrl-C, it logs how to resume."""
    jaxcount.configure(arguments.coordinator, arguments.hosts, arguments.host)
    try:
        yield
    except KeyboardInterrupt:
        log.warning("Repeat the command with --resume to continue from the last checkpoint.")
        raise
