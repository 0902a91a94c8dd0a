"""A compiler fault as Markdown, to paste into the compiler's issue tracker."""

from __future__ import annotations

import ast
import linecache
import re
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from ..diagnosis.finding import Finding
from ..failures import Failure
from ..redaction import redact_text
from .markdown import code_block, code_span
from .text import printable

_MOST_LINES, _LONGEST_LINE = 40, 300
_LINES_AT_EACH_END, _LINES_OF_AN_ERROR = 10, 4
_MARK = "  # <--"
_FOLDERS = re.compile(r"(?<![\w.)\]/])(?:[A-Za-z]:)?[/\\](?:[^\s\"'/\\]+[/\\])+")
_QUOTED_FOLDERS = re.compile(r'(?<=File ")[^"\n]*?[/\\](?:(?:site|dist)-packages[/\\]|(?=[^"/\\\n]*"))')
# torch's errors link to these. Any other address may be private.
_PYTORCHS_SITES = re.compile(r"https://(?:github\.com/pytorch|[\w.-]*pytorch\.(?:org|github\.io))/")


class Script(NamedTuple):
    source: str
    files: list[str]
    how: str
    """What the compiled function does wrong."""
    output: str
    control: str


def render(
    finding: Finding,
    failure: Failure,
    ladder: Mapping[str, str],
    machine: Mapping[str, str],
    file: str,
    script: Script | None,
) -> str:
    """`file` is the path of the guilty line."""
    # The user's file and line mean nothing to a reader who has only the script.
    title = finding.summary.replace(f" at {finding.file}:{finding.line}", "") if script else finding.summary
    parts = [f"# {_text(title)}", "## What happens"]
    if script:
        parts.append(f"Under `torch.compile`, the function `f` below {script.how}.")
    parts += ["The test in which this was found fails with:", _fenced(_public(str(failure)))]
    if finding.confirmed:
        parts.append(f"In re-runs, {_text(finding.confirmed)}.")
    rows = [f"| {_text(name)} | {verdict} |" for name, verdict in ladder.items()]
    parts += ["\n".join(["| Backend | The test |", "|---|---|", *rows]), "## To reproduce"]
    if script:
        beside = "".join(f" It needs `{name}` beside it, which is to be attached." for name in script.files)
        parts += [
            f"`python repro.py` fails, and `python repro.py {script.control}` passes.{beside}",
            _fenced(script.source, "python"),
            "## Output",
            _fenced(_public(_shortened(script.output)) or "(none)"),
        ]
    else:
        parts.append("There is no standalone script: the fault is in tracing Python, which a graph does not show.")
        quoted = ""
        for path, line in [(file, finding.line or 0), *failure.place[-1:]]:
            if (source := _source(path, line)) and source.replace(_MARK, "") != quoted:
                quoted = source.replace(_MARK, "")
                parts += [f"From the project, with line {line} marked:", _fenced(source, "python")]
    if finding.workaround:
        parts += ["## Workaround", _fenced(_public(finding.workaround))]
    parts += ["## Versions", "\n".join(f"- {name}: {_text(value)}" for name, value in machine.items())]
    return "\n\n".join(parts) + "\n"


def _source(file: str, line: int) -> str:
    """The outermost function around the line, or the part of it that is near."""
    lines = linecache.getlines(file)
    try:
        nodes = ast.walk(ast.parse("".join(lines)))
    except (SyntaxError, ValueError):
        return ""
    spans = (
        (min(each.lineno for each in (node, *node.decorator_list)), node.end_lineno or line)
        for node in nodes
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
    )
    first, last = next(((first, last) for first, last in spans if first <= line <= last), (line, line))
    shown = range(max(first, line - _MOST_LINES, 1), min(last, line + _MOST_LINES, len(lines)) + 1)
    marked = (_redacted(lines[number - 1].rstrip()) + _MARK * (number == line) for number in shown)
    return textwrap.dedent("\n".join(marked))


def _redacted(line: str) -> str:
    if "://" in _PYTORCHS_SITES.sub("", line):
        return line[: len(line) - len(line.lstrip())] + "...  # left out: it has a URL, which may be private"
    return redact_text(line)


def _public(text: str) -> str:
    """Without this machine's directories, secrets and private URLs."""
    lines = map(_redacted, redact_text(text).splitlines())
    return _FOLDERS.sub("", _QUOTED_FOLDERS.sub("", "\n".join(lines))).replace('"script.py"', '"repro.py"')


def _shortened(output: str) -> str:
    """Both ends and the errors, which a C++ compiler buries in warnings."""
    lines = [line[:_LONGEST_LINE] for line in redact_text(output).strip().splitlines()]
    if len(lines) <= _MOST_LINES:
        return "\n".join(lines)
    errors = [number for number, line in enumerate(lines) if re.search(r"[Ee]rror(: |$)|Exception: ", line)]
    shown = {start + n for start in errors[:_LINES_AT_EACH_END] for n in range(_LINES_OF_AN_ERROR)}
    shown |= {*range(_LINES_AT_EACH_END), *range(len(lines) - _LINES_AT_EACH_END, len(lines))}
    kept = (line if n in shown else "..." for n, line in enumerate(lines) if n in shown or n - 1 in shown)
    return "\n".join(kept)


def _text(words: str) -> str:
    """Names with punctuation go in code spans, where nothing is markup, a mention or a link."""
    line = _public(printable(words)).replace("\n", " ")
    return re.sub(r"[^\s(,]*[`*_<>\[\]|#@&~$\\][^\s),]*", lambda name: code_span(name[0]), line)


def _fenced(text: str, language: str = "text") -> str:
    return code_block(printable(text).rstrip(), language)
