"""A `Progress` that a test can read afterwards."""

from contextlib import contextmanager

from engines.progress import Progress


class Recorder(Progress):
    def __init__(self):
        self.lines = []  # messages and the titles of steps, in order
        self.totals = {}
        self.counted = {}

    def say(self, message):
        self.lines.append(message)

    @contextmanager
    def step(self, title, total_bytes=None):
        self.say(title)
        self.totals[title], self.counted[title] = total_bytes, 0

        def advance(count):
            self.counted[title] += count

        yield advance
