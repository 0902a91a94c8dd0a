"""Expands `~` and environment variables in the paths of options and ini keys, which no shell has expanded."""

from __future__ import annotations

import os
import string

_ESCAPE_HINT = "write $$ for a literal $"


class ExpansionError(Exception):
    pass


def expand_path(path: str) -> str:
    try:
        return os.path.expanduser(string.Template(path).substitute(os.environ))
    except KeyError as error:
        problem = f"uses the environment variable {error.args[0]}, which is not set"
    except ValueError:
        problem = "has a $ that starts neither $NAME nor ${NAME}"
    raise ExpansionError(f"{path!r} {problem}; {_ESCAPE_HINT}")


def escape_path(path: os.PathLike[str]) -> str:
    """Return the text that `expand_path` turns into the absolute `path`."""
    return os.fspath(path).replace("$", "$$")
