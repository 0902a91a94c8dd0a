"""Mode `compile`: what torch.compile made of a test, and limits on its graph breaks and recompiles."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ..quantities import plural
from .declaration import Mode, Setting, count, flag

if TYPE_CHECKING:
    from ..diagnosis.finding import Finding
    from ..evidence import Evidence
    from ..stacks.torch.compiles.dumps import Dumps
    from ..stacks.torch.compiles.ledger import Counts, Event, Ledger

_NOTES_OF_EACH_KIND = 3
_LONGEST_REASON = 240
_MOST_BYTES_TO_RENDER_UNASKED = 16 * 2**20
"""Of passing tests' traces, in one process. Their pages take as much room again in the report folder."""
_RENDERED = pytest.StashKey[int]()
_TRACE = "torch-trace.log"
_BREAK, _RECOMPILE, _LIMIT = "graph break", "recompile", "recompile limit hit"
_BUDGETS = {"max_graph_breaks": ("graph_break", _BREAK), "max_recompiles": ("recompile", _RECOMPILE)}


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    from ..stacks.torch.compiles import dumps, ledger, logs
    from ..trials import tlparse

    settings, plugins = evidence.settings, evidence.item.config.pluginmanager
    if settings["tlparse"] and not (settings["dumps"] and tlparse.find()):
        raise RuntimeError("tlparse=True needs dumps=True, and the program: pip install 'pytest-gpudebug[tlparse]'")
    selection = logs.Selection(settings["logs"])
    with contextlib.ExitStack() as stack:
        seen = stack.enter_context(ledger.Ledger().open())
        dumped = stack.enter_context(dumps.Dumps(seen).open()) if settings["dumps"] else None
        stack.enter_context(logs.verbose(settings["verbose"]))
        if settings["logs"]:
            stack.enter_context(selection.open())
        plugins.register(shared := _SharedFixtures(seen.aside))
        stack.callback(plugins.unregister, shared)
        if any(settings[name] is not None for name in _BUDGETS):
            evidence.on_pass(lambda: _over_budget(evidence, seen.own))
        evidence.on_failure(lambda error: _explain(evidence, seen, error))
        yield
        # Before Dynamo's reset, which raises once the CUDA context is dead.
        _report(evidence, seen, dumped, selection.text)


class _SharedFixtures:
    """What a fixture of wider scope compiles would count against whichever test comes first."""

    def __init__(self, aside: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._aside = aside

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        with contextlib.nullcontext() if fixturedef.scope == "function" else self._aside():
            return (yield)


def _over_budget(evidence: Evidence, counts: Counts) -> Finding | None:
    from ..diagnosis.finding import Finding
    from ..stacks.torch.compiles.ledger import is_switched_off

    if not counts.frames and is_switched_off():
        evidence.note("Dynamo is switched off, so there were no graph breaks or recompiles to count")
        evidence.keep()
    events, findings = _by_kind(counts), []
    for name, (cause, kind) in _BUDGETS.items():
        if (most := evidence.settings[name]) is not None and len(events[kind]) > most:
            first = events[kind][most]
            summary = (
                f"{plural(len(events[kind]), kind)}, over {name}={most}; the first too many is{_where(evidence, first)}"
            )
            findings.append((Finding(cause, summary), kind, first))
    # Code that runs uncompiled neither breaks nor recompiles, so the counts prove nothing.
    if counts.limits:
        first = counts.limits[0]
        summary = f"the recompile limit was hit{_where(evidence, first)}, so not every call was compiled and counted"
        findings.append((Finding("recompile", summary), _LIMIT, first))
    if not findings:
        return None
    finding, _, first = findings[0]
    finding.file, finding.line = evidence.relative(first.place[0]), first.place[1]
    for each, kind, _ in findings:
        finding.notes += [each.summary] * (each is not finding) + [_line(evidence, kind, one) for one in events[kind]]
    return finding


def _explain(evidence: Evidence, seen: Ledger, error: BaseException) -> None:
    from ..diagnosis.finding import Finding
    from ..stacks.torch.compiles.ledger import lost_its_warm_up

    if found := seen.cause_of(error):
        cause, event = found
        summary = f"the test forbids the {cause.replace('_', ' ')}{_where(evidence, event)}: {_short(event.reason)}"
        evidence.blame(Finding(cause, summary), event.place)
    elif lost_its_warm_up(error):
        evidence.note("the mode compile drops all code that was compiled before the test's own fixtures")


def _report(evidence: Evidence, seen: Ledger, dumped: Dumps | None, log: str) -> None:
    if not (seen.own.frames or seen.shared.frames or log or (dumped and dumped.has_content)):
        return
    evidence.keep()
    events = _by_kind(seen.own)
    evidence.facts["compile"] = {
        "graphs": seen.own.graphs,
        "graph_breaks": [_fact(evidence, each) for each in events[_BREAK]],
        "recompiles": [_fact(evidence, each) for each in events[_RECOMPILE]],
        "recompile_limit": [_fact(evidence, each) for each in events[_LIMIT]],
    }
    evidence.note(_totals(seen.own))
    listing = evidence.path("compile.txt")
    for kind, found in events.items():
        for each in found[:_NOTES_OF_EACH_KIND]:
            evidence.note(_line(evidence, kind, each))
        if len(found) > _NOTES_OF_EACH_KIND:
            evidence.note(f"{listing.name} lists all {plural(len(found), kind)}")
    text = _listing(evidence, seen.own)
    if seen.shared.frames:
        evidence.note(f"not counted, as they come from fixtures that tests share: {_totals(seen.shared)}")
        for each in seen.shared.limits[:_NOTES_OF_EACH_KIND]:
            evidence.note(_line(evidence, _LIMIT, each))
        text += f"\nIn fixtures that tests share: {_listing(evidence, seen.shared)}"
    evidence.attach(listing.name, text)
    if log:
        evidence.attach("torch-logs.log", log)
    if dumped and dumped.has_content:
        _save(evidence, dumped)


def _save(evidence: Evidence, dumped: Dumps) -> None:
    from ..trials import tlparse

    trace, graphs = evidence.path(_TRACE), evidence.path("graphs")
    evidence.attach(trace.name, dumped.trace())
    for folder, files in dumped.graphs.items():
        (graphs / folder).mkdir(parents=True)
        for name, text in files.items():
            (graphs / folder / name).write_text(text, "utf-8", "backslashreplace")
    for gap in dumped.gaps:
        evidence.note(gap)
    asked = evidence.settings["tlparse"]
    if asked is False or not (program := tlparse.find()):
        return
    if asked or evidence.failed or _takes_room(evidence.item.config.stash, trace.stat().st_size):
        problem = tlparse.render(program, trace, evidence.path("tlparse"))
    else:
        problem = "the room for those of passing tests is too small"
    if problem:
        evidence.note(f"no pages, as {problem}. To render them: tlparse {trace.name}")


def _takes_room(stash: pytest.Stash, size: int) -> bool:
    if fits := (total := stash.get(_RENDERED, 0) + size) <= _MOST_BYTES_TO_RENDER_UNASKED:
        stash[_RENDERED] = total
    return fits


def _by_kind(counts: Counts) -> dict[str, list[Event]]:
    return {_LIMIT: counts.limits, _BREAK: list(counts.breaks.values()), _RECOMPILE: counts.recompiles}


def _totals(counts: Counts) -> str:
    numbers = {"graph": counts.graphs, _BREAK: len(counts.breaks), _RECOMPILE: len(counts.recompiles)}
    numbers |= {_LIMIT: len(counts.limits)} if counts.limits else {}
    return ", ".join(plural(number, kind) for kind, number in numbers.items())


def _listing(evidence: Evidence, counts: Counts) -> str:
    events = ((kind, each) for kind, found in _by_kind(counts).items() for each in found)
    parts = (f"{_line(evidence, kind, each)}\n{textwrap.indent(each.detail, '    ')}" for kind, each in events)
    return "\n\n".join([_totals(counts), *parts]) + "\n"


def _fact(evidence: Evidence, event: Event) -> dict[str, Any]:
    file, line = evidence.relative(event.place[0]), event.place[1]
    return {
        "function": event.function,
        "file": file,
        "line": line,
        "reason": event.reason,
        "uncompiled": event.uncompiled,
    }


def _line(evidence: Evidence, kind: str, event: Event) -> str:
    result = f", so {event.uncompiled} runs uncompiled" if event.uncompiled else ""
    return f"{kind}{_where(evidence, event)}{result}: {_short(event.reason)}"


def _where(evidence: Evidence, event: Event) -> str:
    return f"{evidence.at(event.place)} in {event.function}"


def _short(reason: str) -> str:
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."


def _log_names(value: object) -> tuple[str, ...]:
    """Only torch knows all the names, and it must not be imported before the project's conftest."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    names = re.findall(r"[^,\s]+", text) if isinstance(text, str) else None
    if names is None or not all(re.fullmatch(r"[+-]?\w[\w.]*", name) for name in names):
        raise ValueError("must be names as in TORCH_LOGS, such as +dynamo,output_code")
    if "structured" in (name.lstrip("+-") for name in names):
        raise ValueError(f"must be names that TORCH_LOGS has (the structured trace is TORCH_TRACE, kept as {_TRACE})")
    return tuple(names)


MODE = Mode(
    "compile",
    "graph breaks and recompiles with their lines, graphs, IR, kernels and the structured trace",
    _aid,
    {
        "max_graph_breaks": Setting(count, None, "fail a test that has more graph breaks"),
        "max_recompiles": Setting(count, None, "fail a test that has more recompiles"),
        "logs": Setting(_log_names, (), "a TORCH_LOGS selection, written to the evidence"),
        "verbose": Setting(flag, None, "Dynamo's full stacks, as with TORCHDYNAMO_VERBOSE"),
        "dumps": Setting(flag, True, "keep graphs, IR, kernels and the trace, which takes compiling past the cache"),
        "tlparse": Setting(flag, None, "render the trace (default: if installed, for failures and small traces)"),
    },
)
