"""Replaces secrets with a placeholder. Every text that the plugin prints or saves passes through `redact_text`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import secret_patterns
from .secret_patterns import Span, is_secret_setting
from .secret_values import ValueIndex

PLACEHOLDER = "[redacted]"
PLACEHOLDER_PATTERN = re.compile(r"\[redacted(?:#[\d.]+)?\]")
"""In a test id, the placeholder has the index of the test's parameters."""

_SCHEMA_KEY = re.compile(r"[a-z_]{1,20}")
_SETTING = re.compile(r"(?<![\w-])([\w-]++)=(?=([^\s,;&]{1,512}+))")
_MIN_SECRET_LENGTH, _MAX_CACHED_LENGTH, _MAX_CACHE_SIZE = 4, 400, 2**18
_MIN_BINARY_VALUE_LENGTH = 8


class Redactor:
    """Knows the secrets of a run. Redaction is idempotent, so text can pass through it more than once."""

    def __init__(self) -> None:
        self.generation = 0
        """Incremented for each new secret, after which text that was redacted earlier is out of date."""
        self._index = ValueIndex()
        self._cache: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        self._used_aliases: set[str] = set()

    def add_secrets(self, values: Iterable[str]) -> None:
        for value in values:
            if self._index.add_value(value):
                self.generation += 1
                self._cache.clear()

    def add_alias(self, nodeid: str, alias: str) -> None:
        """Set the id under which the test `nodeid` is reported."""
        if nodeid not in self._aliases:
            candidates = itertools.chain([alias], (f"{alias}#{number}" for number in itertools.count(2)))
            self._aliases[nodeid] = next(itertools.filterfalse(self._used_aliases.__contains__, candidates))
            self._used_aliases.add(self._aliases[nodeid])

    def find_spans(self, text: str, extra_spans: Iterable[Span] = ()) -> list[Span]:
        """Return the secrets in `text`, sorted and disjoint."""
        spans = sorted([*extra_spans, *self._index.find_spans(text), *secret_patterns.find_secret_spans(text)])
        if not spans:
            return []
        placeholders = [match.span() for match in PLACEHOLDER_PATTERN.finditer(text)]
        placeholder_positions = {position for span in placeholders for position in range(*span)}
        merged: list[Span] = []
        for start, end in spans:
            if start == end or {start, end - 1} <= placeholder_positions:
                continue
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], end)
            else:
                merged.append((start, end))
        return merged

    def redact_text(self, text: str) -> str:
        if len(text) < _MIN_SECRET_LENGTH:
            return text
        text = self._aliases.get(text, text)
        if (redacted := self._cache.get(text)) is None:
            redacted = replace_spans(text, self.find_spans(text), PLACEHOLDER)
            if len(text) <= _MAX_CACHED_LENGTH and len(self._cache) < _MAX_CACHE_SIZE:
                self._cache[text] = redacted
        return redacted

    def redact_nodeid(self, nodeid: str) -> str:
        """Distinct ids stay distinct. No hash is used for that, since it would expose a weak password to guessing."""
        alias = self._aliases.get(nodeid, nodeid)
        if (redacted := self.redact_text(nodeid)) != alias:
            self._aliases.pop(nodeid, None)
            self.add_alias(nodeid, redacted)
        return self._aliases.get(nodeid, nodeid)

    def redact_json(self, value: Any) -> Any:
        """Return a copy of `value` with the same structure, in which strings and keys are redacted."""
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, (list, tuple)):
            return [self.redact_json(item) for item in value]
        if not isinstance(value, dict):
            return value
        redacted: dict[Any, Any] = {}
        for key, item in value.items():
            if _is_schema_key(key):
                redacted[key] = item if item is None else self.redact_json(item)
                continue
            name = self.redact_text(key)
            is_secret = isinstance(item, str) and secret_patterns.is_secret_literal(key, item)
            name = f"{name}#{len(redacted)}" if name in redacted else name
            redacted[name] = PLACEHOLDER if is_secret else self.redact_json(item)
        return redacted

    def redact_file(self, name: str, data: bytes) -> bytes:
        """Redact the content of the file `name`. In binary data, known values are overwritten at the same length."""
        if b"\0" in data[:8192] and not name.endswith((".txt", ".log")):
            for value in sorted(self._index.values, key=len, reverse=True):
                if len(encoded := value.encode(errors="surrogatepass")) >= _MIN_BINARY_VALUE_LENGTH:
                    data = data.replace(encoded, b"*" * len(encoded))
            return data
        text = data.decode(errors="surrogateescape")
        if (redacted := self.redact_text(text)) == text:
            return data
        if name.endswith(".json"):
            # A span may have included a number or a quote.
            with contextlib.suppress(ValueError, RecursionError):
                return json.dumps(self.redact_json(json.loads(text)), indent=1).encode()
        return redacted.encode(errors="surrogateescape")

    def get_values(self) -> set[str]:
        return self._index.values


@functools.lru_cache(maxsize=4096)
def _is_schema_key(key: object) -> bool:
    """Return True for a key that cannot be a secret, and does not name one."""
    if not isinstance(key, str):
        return True
    return bool(_SCHEMA_KEY.fullmatch(key)) and secret_patterns.classify_name(key) < secret_patterns.Confidence.MEDIUM


@functools.cache
def get_redactor() -> Redactor:
    """Return the redactor of this process, which starts with the secrets of its environment and command line."""
    redactor = Redactor()
    redactor.add_secrets([*extract_from_variables(os.environ), *extract_from_arguments(sys.argv[1:])])
    return redactor


def redact_text(text: str) -> str:
    return get_redactor().redact_text(text)


def redact_nodeid(nodeid: str) -> str:
    return get_redactor().redact_nodeid(nodeid)


def looks_secret(name: str, value: str) -> bool:
    """Return True if the value of the variable or setting `name` is a secret or contains one."""
    return is_secret_setting(name, value) or bool(get_redactor().find_spans(value))


def compile_secret_pattern() -> re.Pattern[str]:
    """Return a pattern that finds a known value or a URL with a password, for a short text such as a dict key."""
    get_redactor().add_secrets(extract_from_variables(os.environ))
    return re.compile("|".join([r"://[^/\s:]*+:[^/\s@]++@", *map(re.escape, get_redactor().get_values())]))


def replace_spans(text: str, spans: Sequence[Span], replacement: str) -> str:
    starts, ends = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
    return replacement.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def extract_from_setting(name: str, value: str) -> Iterator[str]:
    """Yield the secrets in the value of the variable or option `name`."""
    if is_secret_setting(name, value):
        yield value
    yield from (value[start:end] for start, end in secret_patterns.find_secret_spans(value))


def extract_from_variables(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if name == "PYTEST_ADDOPTS":
            yield from extract_from_arguments(split_arguments(value))
        elif name != "PYTEST_CURRENT_TEST":
            yield from extract_from_setting(name, value)


def extract_from_arguments(arguments: Sequence[str]) -> Iterator[str]:
    for previous, argument in itertools.pairwise(["", *arguments]):
        spans = [*find_option_spans(previous, argument), *secret_patterns.find_secret_spans(argument)]
        yield from (argument[start:end] for start, end in spans)


def find_option_spans(previous: str, argument: str) -> Iterator[Span]:
    """Yield what an option's name marks as secret in `argument`, which follows `previous` on a command line."""
    if argument.startswith("-"):
        name, equals, value = argument.partition("=")
        if equals and is_secret_setting(name, value):
            yield len(name) + 1, len(argument)
    elif os.path.exists(argument.partition("::")[0]):
        # A test path, which may follow a flag such as `--use-token`.
        return
    elif previous.startswith("--") and "=" not in previous and is_secret_setting(previous, argument):
        yield 0, len(argument)
    # As in `-o db_password=...` and `--env=API_TOKEN=...`.
    yield from (match.span(2) for match in _SETTING.finditer(argument) if is_secret_setting(match[1], match[2]))


def split_arguments(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()
