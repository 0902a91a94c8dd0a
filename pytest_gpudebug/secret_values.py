"""Finds known secret values in text: verbatim, escaped, encoded or truncated."""

from __future__ import annotations

import base64
import html
import itertools
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

from .secret_patterns import Span, is_random_text

# Every occurrence of `_MIN_INDEXED_LENGTH` characters contains an n-gram that starts at a multiple of `_STRIDE`.
_NGRAM_LENGTH, _STRIDE = 6, 3
_MIN_INDEXED_LENGTH = _NGRAM_LENGTH + _STRIDE - 1
_MIN_AFFIX_LENGTH, _MAX_AFFIX_LENGTH = 4, 24
_MIN_RANDOM_FRAGMENT_LENGTH = 16
# The plugin truncates messages and source lines without an ellipsis, but not below this length.
_MIN_TRUNCATED_TEXT_LENGTH = 200
# These would match ordinary text: short values, line numbers, and the default passwords of test services.
_TRIVIAL_VALUE = re.compile(
    r".{0,3}|[a-z]{4,5}|[-+]?[\d.]{1,5}|\W{4,7}|password|secret|testing|unused|example|default|localhost|postgres"
    r"|pytorch|python|pytest|passed|failed",
    re.IGNORECASE | re.DOTALL,
)
_ELLIPSIS = re.compile(r"\.\.\.+|…")
_WORD_START = re.compile(r"(?<!\w)(?<!\d\.)|(?<=\\[nrt])|(?<=%[0-9A-F]{2})")
_WORD_END = re.compile(r"(?!\w|\.\d)")


class ValueIndex:
    """The cost of a search is linear in the text, and does not depend on the number of long values."""

    def __init__(self) -> None:
        self.values: set[str] = set()
        """With their escaped and encoded variants."""
        self._short_values: list[str] = []
        self._lengths_by_prefix: dict[str, set[int]] = {}
        self._ngrams: set[str] = set()
        self._prefixes: set[str] = set()
        self._suffixes: set[str] = set()

    def add_value(self, value: str) -> bool:
        """Return False if `value` is already known, or is too common in ordinary text to be searched for."""
        value = value.strip()
        if value in self.values or _TRIVIAL_VALUE.fullmatch(value):
            return False
        for variant in _compute_variants(value) - self.values:
            self.values.add(variant)
            if len(variant) < _MIN_INDEXED_LENGTH:
                self._short_values.append(variant)
                continue
            self._lengths_by_prefix.setdefault(variant[:_NGRAM_LENGTH], set()).add(len(variant))
            starts = range(len(variant) - _NGRAM_LENGTH + 1)
            self._ngrams.update(variant[start : start + _NGRAM_LENGTH] for start in starts)
            for length in range(1, min(len(variant), _MAX_AFFIX_LENGTH) + 1):
                self._prefixes.add(variant[:length])
                self._suffixes.add(variant[-length:])
        return True

    def find_spans(self, text: str) -> Iterator[Span]:
        for value in self._short_values:
            start = -1
            while (start := text.find(value, start + 1)) >= 0:
                if _is_occurrence(text, start, start + len(value)):
                    yield start, start + len(value)
        if ngrams := self._ngrams:
            hits = [start for start in range(0, len(text), _STRIDE) if text[start : start + _NGRAM_LENGTH] in ngrams]
            if hits:
                yield from self._find_whole_values(text, hits)
                yield from self._find_fragments(text, hits)
            yield from self._find_truncated_values(text)

    def _find_whole_values(self, text: str, hits: list[int]) -> Iterator[Span]:
        for hit in hits:
            for start in range(max(hit - _STRIDE + 1, 0), hit + 1):
                for length in self._lengths_by_prefix.get(text[start : start + _NGRAM_LENGTH], ()):
                    end = start + length
                    if end <= len(text) and text[start:end] in self.values and _is_occurrence(text, start, end):
                        yield start, end

    def _find_fragments(self, text: str, hits: list[int]) -> Iterator[Span]:
        """Yield long substrings of values, as in a wrapped line or in pytest's diff of two strings."""
        for _, group in itertools.groupby(enumerate(hits), lambda pair: pair[1] - pair[0] * _STRIDE):
            run = [hit for _, hit in group]
            start, last = run[0], run[-1]
            while start > max(run[0] - _STRIDE, 0) and text[start - 1 : start - 1 + _NGRAM_LENGTH] in self._ngrams:
                start -= 1
            while last < run[-1] + _STRIDE and text[last + 1 : last + 1 + _NGRAM_LENGTH] in self._ngrams:
                last += 1
            fragment = text[start : last + _NGRAM_LENGTH]
            min_length = _MIN_RANDOM_FRAGMENT_LENGTH if is_random_text(fragment) else _MAX_AFFIX_LENGTH
            # One repeated character is a separator line or padding.
            if len(fragment) >= min_length and len(set(fragment)) > 2:
                yield start, start + len(fragment)

    def _find_truncated_values(self, text: str) -> Iterator[Span]:
        """Yield a value's prefix before an ellipsis and its suffix after one, as in `'hf_abc...7890'`."""
        gaps = [match.span() for match in _ELLIPSIS.finditer(text)]
        if len(text) >= _MIN_TRUNCATED_TEXT_LENGTH:
            gaps.append((len(text), len(text)))
        for start, end in gaps:
            before, after = text[max(start - _MAX_AFFIX_LENGTH, 0) : start], text[end : end + _MAX_AFFIX_LENGTH]
            prefix = next((before[i:] for i in range(len(before)) if before[i:] in self._prefixes), "")
            suffix = next((after[:i] for i in range(len(after), 0, -1) if after[:i] in self._suffixes), "")
            is_inner_gap = bool(after[:1].strip()) and after[0] not in "'\""
            has_prefix = len(prefix) >= _MIN_AFFIX_LENGTH and (is_inner_gap or not _is_word(prefix))
            has_suffix = len(suffix) >= _MIN_AFFIX_LENGTH
            if prefix and (has_prefix or has_suffix):
                yield start - len(prefix), start
            if suffix and (has_prefix or has_suffix):
                yield (start if prefix else end), end + len(suffix)


def _compute_variants(value: str) -> set[str]:
    data = value.encode(errors="surrogatepass")
    variants = {value, repr(data)[2:-1], html.escape(value), html.escape(value, quote=False)}
    variants |= {quote(data), quote(data, safe=""), quote_plus(data)}
    variants |= {value.replace("'", "'\"'\"'"), value.replace("'", "'\\''")}
    # Twice, for a repr inside a repr or inside JSON.
    variants |= {twice for once in _escape_text(value) for twice in (once, *_escape_text(once))}
    if not _TRIVIAL_VALUE.fullmatch(decoded := unquote(value)):
        variants.add(decoded)
    if len(data) >= _MIN_INDEXED_LENGTH:
        variants.add(base64.b64encode(data).decode().rstrip("="))
    return variants


def _escape_text(text: str) -> set[str]:
    # With a double quote in the string, `repr` escapes single quotes.
    escaped = {repr(text)[1:-1], repr(text + '"')[1:-2], text.encode("unicode_escape").decode()}
    return escaped | {json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


def _is_word(text: str) -> bool:
    return len(text) < 12 and not is_random_text(text)


def _is_occurrence(text: str, start: int, end: int) -> bool:
    """A value that could be part of an ordinary word or number counts only as a whole word."""
    if end - start >= _NGRAM_LENGTH and not _is_word(text[start:end]):
        return True
    return bool(_WORD_START.match(text, start) and _WORD_END.match(text, end))
