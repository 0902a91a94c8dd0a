"""Keeps pytest's log handlers off the logger of torch's structured trace. Imports no torch.

pytest attaches them to every non-propagating logger, and torch then sends them hundreds of empty records.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from ... import imports

LOGGER_NAME = "torch.__trace"


def exclude_handlers(is_excluded: Callable[[logging.Handler], bool]) -> Callable[[], None]:
    """Other handlers, such as that of TORCH_TRACE, are unaffected. Returns the undo."""
    stack = contextlib.ExitStack()

    def patch_logger(_module: Any) -> None:
        logger = logging.getLogger(LOGGER_NAME)
        for handler in list(filter(is_excluded, logger.handlers)):
            logger.removeHandler(handler)
        add_handler = logger.addHandler
        vars(logger)["addHandler"] = lambda hdlr: None if is_excluded(hdlr) else add_handler(hdlr)
        stack.callback(vars(logger).pop, "addHandler", None)

    # If the logger existed before torch's import, a project's `logging.config.dictConfig` would disable it.
    imports.call_after_import("torch._logging._internal", patch_logger)
    return stack.close
