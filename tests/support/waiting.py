"""Waiting for another thread or process."""

import time

from support.scripted import PATIENCE


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
