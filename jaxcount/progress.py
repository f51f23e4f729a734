"""Progress bars and log messages on standard error."""

import logging
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import Progress

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    """Prints log messages above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), style="yellow" if record.levelno >= logging.WARNING else None)


def track_progress[Item](items: Iterable[Item], total: int | None, description: str) -> Iterator[Item]:
    """Yields `items`, with a progress bar if standard error is a terminal."""
    with Progress(console=console, transient=True, disable=not console.is_terminal or total in (0, 1)) as progress:
        yield from progress.track(items, total, description=description)
