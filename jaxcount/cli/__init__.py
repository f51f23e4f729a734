"""The command line. Each command parses its arguments, calls one Python function and prints the result."""

import argparse
import atexit
import gc
import importlib
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from jaxcount import __version__
from jaxcount.cli import evaluation, predict, weights
from jaxcount.errors import JaxcountError

type Handlers = tuple[Callable[[argparse.ArgumentParser], None], Callable[[argparse.Namespace], int | None]]
"""The function that adds a command's arguments, and the one that runs it and returns any exit status."""

COMMANDS = {
    "train": "train a counter; with no arguments, on a synthetic flock",
    "predict": "count the objects in images and videos",
    "evaluate": "measure a run's errors on labeled data",
    "inspect": "show what is read from a data directory",
    "sweep": "compare variants of a configuration, over seeds and images",
    "pretrain": "train a backbone on unlabeled images",
    "adapt": "adapt a run to a new camera or class with a few images",
    "export": "write a run as ONNX, or as the contest's .pth",
    "convert": "convert a .pth or safetensors file to Flax",
    "submit": "write the contest's submission.npz",
    "score": "score a submission.npz",
}
HANDLERS: dict[str, Handlers] = {
    "predict": (predict.add_predict_arguments, predict.run_predict),
    "evaluate": (evaluation.add_evaluate_arguments, evaluation.run_evaluate),
    "inspect": (evaluation.add_inspect_arguments, evaluation.run_inspect),
    "submit": (evaluation.add_submit_arguments, evaluation.run_submit),
    "score": (evaluation.add_score_arguments, evaluation.run_score),
    "export": (weights.add_export_arguments, weights.run_export),
    "convert": (weights.add_convert_arguments, weights.run_convert),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    start_time = time.monotonic()
    if argv is None:
        argv = sys.argv[1:]
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        # Cyclic garbage collection of the libraries' objects, on import and at exit, takes a fifth of a short command.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    parser = Parser(prog="jaxcount", description="Count objects in images by density estimation.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            add_arguments, run_command = HANDLERS.get(name) or _import_training_handlers(name)
            subparser.add_argument("--json", action="store_true", help="print the result as JSON")
            add_arguments(subparser)
            subparser.set_defaults(run_command=run_command, started=start_time)
    arguments = parser.parse_args(argv or ["--help"])
    return run_with_error_handling(lambda: arguments.run_command(arguments))


def _import_training_handlers(name: str) -> Handlers:
    """Imports a training command only when it is used, because its configuration model is slow to import."""
    module = importlib.import_module(f"{__name__}.{name}")
    return module.add_arguments, module.run


def run_with_error_handling(command: Callable[[], int | None]) -> int:
    """Runs `command` with logging to standard error, and returns its exit status. A user error prints one line."""
    from jaxcount.progress import ConsoleHandler

    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Otherwise each retry of a download prints a warning.
    # A full disk also fails JAX's cache writes and truncates their entries, which only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    logger = logging.getLogger("jaxcount")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    try:
        return command() or 0
    except BrokenPipeError:
        return 141
    except (JaxcountError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
