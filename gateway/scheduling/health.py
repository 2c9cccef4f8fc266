"""Has a variant been failing, and when may it be tried again?"""

from dataclasses import dataclass

# Doubling from a second, a broken engine costs about ten starts in its first ten minutes.
FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 120.0
# Staying up this long ends a run of failures.
FORGIVEN_AFTER_SECONDS = 60.0


@dataclass
class Health:
    failures: int = 0
    """In a row."""
    cause: str = ""
    retry_at: float = 0.0
    cannot_start: bool = False
    """The last failure was of a start, so waiting for the next one is unlikely to help."""
    suspect: bool = False
    """Out of service, where another can serve, until it has started and passed a probe."""

    def failed_to_start(self, cause: str, now: float) -> None:
        self.failures += 1
        self.cause, self.cannot_start, self.suspect = cause, True, True
        self.retry_at = now + _backoff_seconds(self.failures)

    def crashed(self, cause: str, up_seconds: float, now: float) -> None:
        """One crash may be chance, and is restarted at once."""
        self.failures = 1 if up_seconds >= FORGIVEN_AFTER_SECONDS else self.failures + 1
        self.cause, self.cannot_start, self.suspect = cause, False, self.failures > 1
        self.retry_at = now + (_backoff_seconds(self.failures - 1) if self.suspect else 0.0)

    def started(self) -> None:
        self.cannot_start = self.suspect = False


def _backoff_seconds(failures: int) -> float:
    return min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 16))
