"""Recognizes a secret by its name, its context or its format. Every search is linear in the length of the text."""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Iterator

Span = tuple[int, int]


class Confidence(enum.IntEnum):
    """That a name denotes a secret. `token`, `key` and `pass` are also ordinary terms of models and compilers."""

    NONE = 0
    LOW = 1
    MEDIUM = 2
    HIGH = 3


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A suffix, for names without separators such as PGPASSWORD.
_SECRET_WORD = re.compile(
    r"(?:passw(?:or)?ds?|passphrase|passcode|secrets?|credentials?|(?:api|access|secret|private)key"
    r"|(?:api|auth|access|github|hf)token|dbpass|sshpass)$|^(?:authorization|creds)$"
)
_AMBIGUOUS_WORDS = {"token", "key", "keys", "pass", "pwd", "pw", "auth", "pat", "cookie", "bearer", "jwt", "webhook"}
_CREDENTIAL_QUALIFIER = re.compile(
    r"api|access|auth|oauth|bearer|refresh|session|private|secret|signing|encryption|license|master|account|app|client"
    r"|deploy|bot|hf|hub|github|gh|gitlab|wandb|openai|aws|db|database|mysql|pg|redis|smtp|proxy|ssh|admin|root|user"
)
_ORDINARY_QUALIFIER = re.compile(
    r"pad|eos|bos|unk|sep|cls|mask|stop|start|end|next|last|first|second|special|image|per|max|min|num|cache|sort"
    r"|primary|foreign|public|partition|dict|custom|grad|graph|fusion|forward|backward|compiler|llvm|mlir|fx|single"
    r"|pre|post|opt|lowering|inductor|disable|enable|skip|only"
)
# After a secret word, these name a property of the secret.
_METADATA_WORD = re.compile(
    r"ids?|file|path|dir|sock|url|uri|endpoint|name|type|len|length|count|size|limit|budget|ttl|timeout|env|var|mode"
    r"|method|backend|provider|helper|store|user|username|enabled|required"
)
_FLAG = re.compile(r"-?[01]?|true|false|yes|no|on|off|none|null|auto|default|(?:en|dis)abled?", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"[-+]?(?:\d{1,5}|\d*\.\d+|\d+(?:\.\d*)?e-?\d{1,2})")
_CAMEL_CASE = re.compile(r"[a-z]*+(?:[A-Z][a-z]{2,}+)++")
# Such as `resnet50` and `layers.0.weight`.
_LOWERCASE_NAME = re.compile(r"(?:(?:[a-z]++\d{0,3}+|\d{1,3}+[a-z]?)(?:[-_./]++|$))++")
_DIGIT, _LETTER = re.compile(r"\d"), re.compile(r"[A-Za-z]")
# A placeholder, a shell variable or a field of a format string.
_REFERENCE = re.compile(
    r"""["']?(?:\[redacted|\$[A-Z_][A-Z0-9_]*+(?![^\s"'])|\$?\{[\w.\[\]'"()]*\}|%s\b|\*{3}|<\w+>|\.{3}(?!\w))"""
)

_URL_CREDENTIALS = re.compile(
    r"""://(?:[^\s/?#"'\[:]{0,256}+:(?!\d++[/?#"',])([^\s"@]{1,256}+(?:@[^\s"'/@,]*+(?=@))*+)|([\w%.~-]{16,256}+))@"""
)
_TOKEN_FORMAT = re.compile(
    r"""(?=[hgsrpndxtwyAS])(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))(?:
        (?:hf_|gh[pousr]_|[sr]k_(?:live|test)_|npm_|gsk_|r8_|dapi|xai-)([A-Za-z0-9]++(?:\.{3}[A-Za-z0-9]++)?)
      | (?:github_pat_|glpat-|glrt-|sk-|xox[abeprs]-|pypi-AgE|dckr_pat_|wandb_v1_|AIza|ya29\.|hvs\.|SG\.)
        ([\w-]++(?:\.{3}[\w-]++|\.[\w-]{20,}+)?)
      | A[KS]IA[A-Z0-9]{12,}+
    )""",
    re.VERBOSE | re.ASCII,
)
_JSON_WEB_TOKEN = re.compile(r"eyJ(?<![\w-]eyJ)[\w-]{4,}+(?:\.{3}[\w-]++|\.[\w-]{4,}+\.[\w-]*+)")
_WEBHOOK_PATH = re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{16,}+)")
_BEARER = re.compile(r"(?:Bearer|bearer|Basic)(?: |%20)([\w.~+/=-]{8,}+)")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----((?:[^-]++|-(?!----))*+)(-----END)?")
_BASE64_LINES = re.compile(r"(?:(?:\s|\\+[rn]|E(?= ))*+[\w+/=.]{12,}+)++")

_ASSIGNMENT = re.compile(
    r"""(?=[pstkacw])(?:pass|pwd|secret|token|key|auth|cred|cookie|sig|webhook)[\w-]{0,40}+
        (?P<separator>(?:\\?["'])?\]?[ \t]{0,8}+(?:=(?!=)|:(?!:))[ \t]{0,8}+|["'],[ ]|[ ](?!-))""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_REVERSED_NAME = re.compile(r"[\w-]*+")
_SCHEME = re.compile(r"""[bf]?(?:\\?["'])?(?:bearer|basic|token|digest|negotiate|apikey) ++""", re.IGNORECASE)
_QUOTED_VALUE = re.compile(r"""[rbf]{0,2}(\\?["'])((?:(?!\1)(?:[^\\\n]|\\.))*+)(\1)?""")
_UNQUOTED_VALUE = re.compile(r"""[^\s"'\\&;,()\[\]{}<>`]*+""")
_EXPRESSION = re.compile(r"[a-z]*+(?:[._]++[a-z0-9]*+)++|[A-Z]++(?:_[A-Z0-9]++)++|[a-z_]++(?:\.\w++)++")
_MAX_NAME_LENGTH = 64


@functools.lru_cache(maxsize=4096)
def classify_name(name: str) -> Confidence:
    """Compare whole words: `HF_TOKEN` and `apiKey` are secret, and `--max-tokens` and `--pad-token-id` are not."""
    words = [word.lower() for word in _WORD.findall(name)]
    confidence = Confidence.NONE
    for index, word in enumerate(words):
        previous_word, following_words = words[index - 1] if index else "", words[index + 1 :]
        if word == "webhook" and following_words == ["url"]:
            return Confidence.MEDIUM
        if following_words and _METADATA_WORD.fullmatch(following_words[-1]):
            continue
        if _SECRET_WORD.search(word):
            return Confidence.HIGH
        if word in _AMBIGUOUS_WORDS and not _ORDINARY_QUALIFIER.fullmatch(previous_word):
            if _CREDENTIAL_QUALIFIER.fullmatch(previous_word):
                return Confidence.HIGH
            is_weak = following_words or word in ("key", "keys")
            confidence = max(confidence, Confidence.LOW if is_weak else Confidence.MEDIUM)
    return confidence


def is_secret_setting(name: str, value: str) -> bool:
    """Return True if `value` is a secret as the value of the environment variable or option `name`."""
    confidence = classify_name(name)
    if confidence is Confidence.NONE or name == "PWD" or _FLAG.fullmatch(value) or _REFERENCE.match(value):
        return False
    # The path of a key file is not a secret.
    if os.path.isfile(value) or (os.path.isabs(value) and os.path.exists(value)):
        return False
    if confidence is Confidence.LOW:
        is_random = len(value) >= 8 and is_random_text(value) and not _LOWERCASE_NAME.fullmatch(value)
        return is_random or (len(value) >= 16 and value.isalnum())
    return confidence is Confidence.HIGH or not _SMALL_NUMBER.fullmatch(value)


def is_secret_literal(name: str, value: str) -> bool:
    """Like `is_secret_setting`, for a name in code or in output, where `token` usually is a model's token."""
    confidence = classify_name(name)
    if confidence < Confidence.MEDIUM or not is_secret_setting(name, value):
        return False
    return confidence is Confidence.HIGH or (len(value) >= 10 and is_random_text(value))


def is_random_text(text: str) -> bool:
    """Return True unless `text` reads as words or as a number."""
    if " " in text or not _LETTER.search(text):
        return False
    is_mixed_case = not (text.islower() or text.isupper() or _CAMEL_CASE.fullmatch(text))
    return is_mixed_case or bool(_DIGIT.search(text))


def find_secret_spans(text: str) -> Iterator[Span]:
    """Yield the credentials in URLs, headers and `name=value` pairs, and the tokens of a known format."""
    if "://" in text:
        for match in _URL_CREDENTIALS.finditer(text):
            start, end = match.span(match.lastindex or 0)
            if not _REFERENCE.match(text[start:end]):
                yield start, end
        yield from (match.span(1) for match in _WEBHOOK_PATH.finditer(text))
    yield from (match.span() for match in _TOKEN_FORMAT.finditer(text) if _is_token(match))
    yield from (match.span() for match in _JSON_WEB_TOKEN.finditer(text))
    yield from (match.span(1) for match in _BEARER.finditer(text) if is_random_text(match[1].rstrip(".")))
    for match in _PRIVATE_KEY.finditer(text):
        if match[2] and _BASE64_LINES.search(match[1][:400]):
            yield match.span(1)
        elif lines := _BASE64_LINES.match(text, *match.span(1)):
            yield lines.span()
    yield from _find_assigned_secrets(text)


def _is_token(match: re.Match[str]) -> bool:
    """Identifiers have these prefixes too, such as `hf_BertForQuestionAnswering` and `sk-learn-compatible`."""
    if (body := match[1] or match[2]) is None:
        return True
    is_long = len(body) >= 20 or (len(body) >= 10 and ("..." in body or len(_DIGIT.findall(body)) >= 2))
    is_one_word = len(body) >= 30 and body.isalpha() and not _CAMEL_CASE.fullmatch(body)
    return is_one_word or (is_long and is_random_text(body))


def _find_assigned_secrets(text: str) -> Iterator[Span]:
    position = 0
    while match := _ASSIGNMENT.search(text, position):
        position = match.end()
        preceding_text = text[max(match.start() - _MAX_NAME_LENGTH, 0) : match.start()]
        name_start = _find_match_end(_REVERSED_NAME, preceding_text[::-1], 0)
        name = text[match.start() - name_start : match.start("separator")]
        separator = match["separator"].lstrip("\\\"']")
        is_query = separator == "=" and preceding_text[: len(preceding_text) - name_start].endswith(("?", "&"))
        is_signature = is_query and name.lower().rpartition("-")[2] in ("sig", "signature", "key")
        if not is_signature and classify_name(name) < Confidence.MEDIUM:
            continue
        scheme = _SCHEME.match(text, position) if "authorization" in name.lower() else None
        if separator in (" ", ", ") and not (name.startswith("--") or scheme):
            continue
        start = scheme.end() if scheme else position
        if _REFERENCE.match(text[start : start + _MAX_NAME_LENGTH]):
            continue
        quoted = None if scheme else _QUOTED_VALUE.match(text, start)
        start, end = quoted.span(2) if quoted else (start, _find_match_end(_UNQUOTED_VALUE, text, start))
        # A long value is scanned only once.
        position = max(position, end - _MAX_NAME_LENGTH)
        value = text[start:end]
        if scheme or (is_query and not quoted):
            is_secret = not _FLAG.fullmatch(value) and not _SMALL_NUMBER.fullmatch(value)
        elif quoted:
            # In `"password=" + value`, the quote closes a string.
            is_string = not value.startswith((" ", ",", ")")) and (quoted[3] or " " not in value)
            is_secret = bool(is_string) and not _REFERENCE.match(value) and is_secret_literal(name, value)
        else:
            is_secret = _is_unquoted_secret(name, separator, value, text[end : end + 1])
        if is_secret:
            yield start, end


def _is_unquoted_secret(name: str, separator: str, value: str, next_character: str) -> bool:
    """Tell `password=hunter2` from source code, such as `login(password=args.password)` and `password: str`."""
    is_expression = _EXPRESSION.fullmatch(value) or (value.isalpha() and (len(value) < 4 or classify_name(value)))
    if next_character in ("(", "[") and value.replace(".", "_").isidentifier():
        return False
    if separator != "=":
        return len(value) >= 6 and not is_expression and is_random_text(value) and is_secret_literal(name, value)
    if is_expression and next_character in (",", ")"):
        return False
    is_setting = name.startswith("--") or (name.isupper() and "_" in name)
    return is_secret_setting(name, value) if is_setting else is_secret_literal(name, value)


def _find_match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
