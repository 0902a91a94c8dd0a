"""The options that this Python interpreter was started with."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Sequence

_OPTION = re.compile(r"-(?P<flags>[bBdEiIOPqRsStuvx]*)(?:(?P<name>[WXcm])(?P<value>.*))?", re.DOTALL)
# The other flags only affect the interpreter's own input and output.
_INHERITED_FLAGS = "bBEIOPsS"


@functools.cache
def get_options() -> tuple[str, ...]:
    """Return the options that can change a test's outcome, such as `-O`, `-Werror` and `-Xdev`."""
    return parse_options(sys.orig_argv[1:])


def parse_options(arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the inherited options among `arguments`, one word each, up to the script, `-m` or `-c`."""
    options, words = [], iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
            continue
        if word == "-" or not (match := _OPTION.fullmatch(word)):
            break
        options += [f"-{flag}" for flag in match["flags"] if flag in _INHERITED_FLAGS]
        if match["name"] in ("c", "m"):
            break
        if match["name"]:
            options.append(f"-{match['name']}{match['value'] or next(words, '')}")
    return tuple(options)
