"""Runs jaxcount commands in subprocesses, and publishes result tables."""

import json
import platform
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import psutil

EXPERIMENTS_DIRECTORY = Path(__file__).parent
DOCS_DIRECTORY = EXPERIMENTS_DIRECTORY.parent / "docs"


class CommandResult(NamedTuple):
    result: Any
    seconds: float
    peak_gib: float


def run_jaxcount(*arguments: object) -> CommandResult:
    """Runs a command, and returns its JSON output, wall time and peak resident memory."""
    start_time = time.monotonic()
    command = [sys.executable, "-m", "jaxcount", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as output:
        # A child's `ru_maxrss` starts at its parent's, so the resident size is sampled instead.
        process, peak = psutil.Popen(command, stdout=output), 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit(f"failed: {' '.join(command)}")
        output.seek(0)
        return CommandResult(json.load(output), time.monotonic() - start_time, peak / 2**30)


def get_core_count() -> int:
    return len(psutil.Process().cpu_affinity())


def publish_table(
    name: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    libraries: Sequence[str] = ("jax",),
    gpu_name: str | None = None,
    footnote: str = "",
) -> None:
    """Prints a Markdown table, and writes it between `<!-- name -->` and `<!-- /name -->` in the docs."""
    import cpuinfo

    device_name = gpu_name or cpuinfo.get_cpu_info()["brand_raw"]
    machine = f"{device_name}, {get_core_count()} cores, Python {platform.python_version()}"
    versions = ", ".join(f"{library} {version(library)}" for library in libraries)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    text = "\n".join([*lines, "", f"{machine}, {versions}. {footnote}".strip(), ""])
    print(text, flush=True)
    for page in DOCS_DIRECTORY.glob("*.md"):
        before, marker, after = page.read_text().partition(f"<!-- {name} -->\n")
        if marker:
            page.write_text(f"{before}{marker}\n{text}\n{after[after.index(f'<!-- /{name} -->') :]}")
