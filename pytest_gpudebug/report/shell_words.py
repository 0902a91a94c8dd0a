"""Quotes the words of a rerun command without their secrets, and resolves its references to variables."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping

from .. import redaction
from ..secret_patterns import Span

_QUOTED_TEXT = re.compile(r"""'[^']*+'|"\$(\w++)"|"[^"]*+"|\\.""")
_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")


class UnresolvedSecretError(Exception):
    """The command cannot be run as it was, since a value in it is not available."""


def quote_word(word: str) -> str:
    """In a log, GitHub would obey `##[`, which here can only stand inside quotes."""
    return shlex.quote(word).replace("##[", "##''[")


def quote_without_secrets(word: str, environ: Mapping[str, str], known_spans: Iterable[Span] = ()) -> str:
    """Replace each secret in `word` with `"$NAME"` if a variable of `environ` has it, or else with the placeholder."""
    parts, literal, position = [], "", 0
    for start, end in redaction.get_redactor().find_spans(word, known_spans):
        if end <= position:
            continue
        start = max(start, position)
        if reference := _find_variable(word, (start, end), position, environ):
            name, start, end = reference
            literal += word[position:start]
            parts += [*[quote_word(literal)] * bool(literal), f'"${name}"']
            literal = ""
        else:
            literal += word[position:start] + redaction.PLACEHOLDER
        position = end
    literal += word[position:]
    return "".join(parts) + quote_word(literal) * bool(literal or not parts)


def _find_variable(word: str, span: Span, min_start: int, environ: Mapping[str, str]) -> tuple[str, int, int] | None:
    """Return the variable with the shortest value that covers `span` in `word`, and the span of that value."""
    candidates = []
    for name, value in environ.items():
        start = word.find(value, max(span[1] - len(value), min_start), span[0] + len(value))
        # A short value may be equal by coincidence.
        if start >= 0 and _VARIABLE_NAME.fullmatch(name) and redaction.looks_secret(name, value):
            candidates.append((len(value), name, start))
    if not candidates:
        return None
    length, name, start = min(candidates)
    return name, start, start + length


def split_command(command: str, environ: Mapping[str, str]) -> list[str]:
    """Split `command` as a shell would, expanding only `"$NAME"`. Raises ValueError for unbalanced quotes."""

    def expand_reference(match: re.Match[str]) -> str:
        if match[1] and not environ.get(match[1]):
            raise UnresolvedSecretError(f"its command needs the environment variable {match[1]}, which is not set")
        return shlex.quote(environ[match[1]]) if match[1] else match[0]

    if redacted_words := list(filter(redaction.PLACEHOLDER_PATTERN.search, shlex.split(command))):
        raise UnresolvedSecretError(
            f"its command has a redacted secret in {', '.join(redacted_words)}. "
            "If the run takes that value from an environment variable, the command refers to the variable instead"
        )
    return shlex.split(_QUOTED_TEXT.sub(expand_reference, command))
