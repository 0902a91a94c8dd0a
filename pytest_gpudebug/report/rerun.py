"""The command that shows one failure again."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .. import redaction
from ..cases import Case, get_secret_switches
from ..modes.auto import DIAGNOSING
from .shell_words import quote_without_secrets, quote_word

ADDOPTS_VARIABLE = "PYTEST_ADDOPTS"

# A project can define only uppercase short options.
_SHORT_KEPT = re.compile("-[pcoA-Z]")
# These choose other tests, spread or repeat them, or write the run's own files. Each is matched as a whole name,
# since a project may have its own `--distributed` or `--group-size`.
_LONG_DROPPED = re.compile(
    r"""--(
        gpudebug(-.+)? | numprocesses | maxprocesses | dist | tx | max-worker-restart | reruns(-.+)? | only-rerun
        | lf | lfnf | last-failed(-no-failures)? | ff | failed-first | nf | new-first | (sw|stepwise)(-skip|-reset)?
        | deselect | ignore(-glob)? | pyargs | junit-?(xml|prefix) | html | self-contained-html | report-log(-.+)?
        | json-report(-.+)? | cov(-.+)? | basetemp | log-file(-.+)? | debug | cache-clear | maxfail | exitfirst | tb
        | color | verbose | verbosity | quiet | durations(-min|-path)? | pdb(cls)? | trace(-?config)? | splits | group
        | shard(-id)? | num-shards | show-capture | no-header | no-summary | disable-warnings
    )""",
    re.VERBOSE,
)
_NEGATIVE = re.compile(r"-\d*\.?\d+")


def command(
    case: Case,
    args: Sequence[str],
    paths: Sequence[str],
    cwd: Path,
    before: Sequence[tuple[str, str]] = (),
    environ: Mapping[str, str] = os.environ,
    in_gdb: bool = False,
) -> str:
    """`args` is the run's command line and `paths` are those of its words that named tests.

    `before` has the path and name of each test that must run first. `environ` is the run's initial environment.
    """

    def address(path: str, name: str) -> str:
        file = os.path.relpath(path, cwd) if Path(path).is_relative_to(cwd) else path
        return f"{file}::{name}" if name else file

    variables = {name: quote_word(value) for name, value in case.environ.items()}
    variables |= {name: f'"${name}"' for name in get_secret_switches(environ)}
    added_options = _filter_options(redaction.split_arguments(environ.get(ADDOPTS_VARIABLE, "")), paths)
    if added_options:
        has_secret = _join_without_secrets(added_options, {}) != joined(added_options)
        variables[ADDOPTS_VARIABLE] = f'"${ADDOPTS_VARIABLE}"' if has_secret else quote_word(joined(added_options))
    # xdist adds -B to its workers, and it changes no outcome.
    interpreter_options = [option for option in case.traces.get("interpreter_options", ()) if option != "-B"]
    words = ["pytest", *(address(*test) for test in (*before, (case.path, case.name)))]
    words += _filter_options(args, paths)
    if in_gdb:
        words[:1] = ["gdb", "-ex", "run", "--args", sys.executable, *interpreter_options, "-m", "pytest"]
    else:
        words[:0] = ["python", *interpreter_options, "-m"] if interpreter_options else []
        words += [f"--gpudebug={_modes(case)}"] * bool(case.modes)
        words += [f"--gpudebug-timeout={case.timeout:g}"] if case.timeout and case.failure.symptom == "hang" else []
    assignments = [f"{name}={value}" for name, value in sorted(variables.items())]
    return " ".join([*assignments, _join_without_secrets(words, environ)])


def joined(words: Sequence[str]) -> str:
    return " ".join(map(quote_word, words))


def _join_without_secrets(words: Sequence[str], environ: Mapping[str, str]) -> str:
    return " ".join(
        quote_without_secrets(word, environ, redaction.find_option_spans(previous, word))
        for previous, word in itertools.pairwise(["", *words])
    )


def _filter_options(args: Sequence[str], paths: Sequence[str]) -> list[str]:
    return [word for option in _options(args, paths) if _is_kept(option) for word in option]


def _modes(case: Case) -> str:
    return ",".join(dict.fromkeys("bisect" if name in DIAGNOSING else name for name in case.modes))


def _options(args: Sequence[str], paths: Sequence[str]) -> Iterator[list[str]]:
    """Each option with its values."""
    option: list[str] = []
    for word in args:
        is_option = word.startswith("-") and not _NEGATIVE.fullmatch(word)
        if is_option or (word in paths and option not in ([flag] for flag in ("--rootdir", "--confcutdir"))):
            if option:
                yield option
            option = [word] if is_option else []
        elif option:
            option.append(word)
    if option:
        yield option


def _is_kept(option: list[str]) -> bool:
    name = option[0].partition("=")[0]
    if name in ("--gpudebug-target", "--gpudebug-set"):
        return True
    if option[0].startswith("--"):
        return option[0] != "--" and not _LONG_DROPPED.fullmatch(name)
    return bool(_SHORT_KEPT.match(option[0]))
