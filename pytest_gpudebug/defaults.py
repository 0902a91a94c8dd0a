"""Defaults that both pytest's options and the command have."""

DEFAULT_DIRECTORY = "gpudebug-report"
DEFAULT_MAX_EVENTS = 100_000
