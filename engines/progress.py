"""How slow work reports on itself, without knowing who is watching."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Progress:
    """Reports to the log. The command line substitutes progress bars. Safe from any thread."""

    def say(self, message: str) -> None:
        log.info("%s", message)

    @contextmanager
    def step(self, title: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
        """Mark out one piece of work. Yields a function to call with each further byte count."""
        self.say(title)
        yield lambda _: None
