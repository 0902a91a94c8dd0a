"""Mode `isolate`: a clean process for each test."""

from .declaration import Mode

MODE = Mode("isolate", "run each test in a clean process of its own", needs=(), apart=True)
