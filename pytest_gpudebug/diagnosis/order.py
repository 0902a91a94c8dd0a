"""A test that passes alone: which earlier test or import makes it fail, and what that left behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ..history import Earlier, History
from ..stacks.torch.leftovers import COMPILED_CODE
from ..trials.spec import Switches
from .finding import Finding
from .inquiry import AS_WRITTEN, Inquiry, Verdict

# The earlier tests of one trial may have taken this long in the real run.
_MOST_SECONDS = 120
_MOST_PARTS_TO_TRY = 8


def investigate(inquiry: Inquiry, history: History, known: Sequence[str]) -> Finding | None:
    """`known` are the tests already found to spoil others in this run."""
    tests, others = history.tests, [file for file in history.files if file != inquiry.case.path]

    def after(indexes: Sequence[int], files: Sequence[str] = ()) -> Switches:
        imports = {*files, *(tests[index].path for index in indexes)} - {inquiry.case.path}
        return Switches(after=tuple(sorted(indexes)), imports=tuple(sorted(imports)))

    def by_import(files: Sequence[str]) -> Finding | None:
        guilty = _needed(files, lambda some: inquiry.fails_there(after((), some)))
        return _finding(inquiry, after((), guilty), [(str(inquiry.path(file)), file, "") for file in guilty])

    for guess in _guesses(inquiry, tests, known):
        if not inquiry.fails_there(whole := after(guess)):
            continue
        inquiry.finding.summary = f"the test passes alone, and fails after {len(guess)} of the earlier tests"
        # Running a test also imports its file.
        if whole.imports and inquiry.fails_there(after((), whole.imports)):
            return by_import(whole.imports)
        # Each of the tests that used up the recompile limit is needed, which a search would take long to learn.
        used_up = _hit_limit(inquiry, whole) and inquiry.passes(after(guess[:-1]))
        guilty = guess if used_up else _needed(guess, lambda some: inquiry.fails_there(after(some)))
        return _finding(inquiry, after(guilty), [tests[index][:3] for index in sorted(guilty)])
    if others and inquiry.fails_there(after((), others)):
        return by_import(others)
    if tried := len(_affordable(tests, range(len(tests)))):
        which = "all" if tried == len(tests) else f"the last {tried} of the"
        inquiry.finding.notes.append(f"it does not fail that way after {which} {len(tests)} earlier tests either")
    return None


def _guesses(inquiry: Inquiry, tests: list[Earlier], known: Sequence[str]) -> Iterator[list[int]]:
    """The likeliest and cheapest first. All the earlier tests together are the last resort."""
    own = {name for ended in inquiry.result(AS_WRITTEN).all("ended") for name in ended.get("compiled", ())}
    last_to_change = {part: index for index, test in enumerate(tests) for part in test.changed}
    conditions: list[Callable[[int, Earlier], object]] = [
        lambda index, test: test.nodeid in known,
        lambda index, test: index in last_to_change.values(),
        lambda index, test: own.intersection(test.compiled),
        lambda index, test: test.path == inquiry.case.path,
        lambda index, test: True,
    ]
    for holds in conditions:
        if guess := _affordable(tests, [index for index, test in enumerate(tests) if holds(index, test)]):
            yield guess


def _affordable(tests: list[Earlier], indexes: Sequence[int]) -> list[int]:
    chosen, seconds = [], 0.0
    for index in reversed(indexes):
        # A single slow test is worth a try, and is no reason to pass over quick ones.
        if len(indexes) == 1 or seconds + tests[index].seconds <= _MOST_SECONDS:
            seconds += tests[index].seconds
            chosen.append(index)
    return chosen[::-1]


def _needed[T](suspects: Sequence[T], fails: Callable[[list[T]], bool], beside: Sequence[T] = ()) -> list[T]:
    """A smallest part of `suspects` that fails. With one culprit, each trial is half as long as the last."""
    if len(suspects) == 1:
        return list(suspects)
    early, late = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    for half in (late, early):
        if fails([*beside, *half]):
            return _needed(half, fails, beside)
    from_late = _needed(late, fails, [*beside, *early])
    return [*_needed(early, fails, [*beside, *from_late]), *from_late]


def _hit_limit(inquiry: Inquiry, trial: Switches) -> bool:
    return bool(inquiry.result(trial).all("recompile_limit") and not inquiry.result(AS_WRITTEN).all("recompile_limit"))


def _finding(inquiry: Inquiry, trial: Switches, culprits: Sequence[tuple[str, str, str]]) -> Finding | None:
    """`culprits` are each an id, a path and a name, which a file lacks."""
    # Chance can lead a search to any test, and so can a file that a trial has left.
    if not inquiry.always(trial, AS_WRITTEN):
        return None
    *others, last = [nodeid for nodeid, _, _ in culprits]
    who = last if trial.after else f"importing {last}"
    who += f" and {len(others)} more" * bool(others)
    finding = inquiry.finding = Finding("order", f"the test passes alone, and fails after {who}", test=last)
    finding.confirmed = "it fails after that each time, and passes each time alone"
    finding.proof = trial
    finding.before = [(path, name) for _, path, name in culprits]
    finding.facts["order"] = {"tests": [*others, last], "state": []}
    finding.notes += [f"it also needs {', '.join(others[:5])}{', ...' * (len(others) > 5)}"] * bool(others)
    _name_state(inquiry, trial, finding)
    return finding


def _name_state(inquiry: Inquiry, trial: Switches, finding: Finding) -> None:
    result = inquiry.result(trial)
    left: dict[str, Sequence[str]] = {k: v for event in result.all("left") for k, v in event["changes"].items()}
    if _hit_limit(inquiry, trial):
        left[COMPILED_CODE] = "recompile_limit", "the recompile limit used up"
    elif result.all("traced"):
        left[COMPILED_CODE] = "compiled_code", "compiled code"

    def mends(parts: Sequence[str]) -> bool:
        # A pass is a pass here, also if the earlier tests ran into the recompile limit.
        undone = trial.but(undo=tuple(parts))
        return inquiry.verdict(undone) in (Verdict.PASS, Verdict.VOID) and inquiry.result(undone).status == "passed"

    # A changed setting explains more than the code that was compiled under it.
    tries = [[part] for part in list(left)[:_MOST_PARTS_TO_TRY]]
    if not (
        parts := next(filter(mends, tries), None)
        or (len(left) > 1 and mends(list(left)) and _needed(list(left), mends))
    ):
        told = [words for part, (_, words) in left.items() if part != COMPILED_CODE]
        finding.notes.append("what it leaves is not among the state that is tracked: look for a global or a mock")
        finding.notes += [f"it also leaves {'; '.join(told[:5])}, which is not what matters"] * bool(told)
        return
    told = [left[part][1] for part in parts]
    finding.subsystem, finding.facts["order"]["state"] = left[parts[0]][0], told
    finding.summary += f", which leaves {' and '.join(told)}"
    finding.confirmed = f"it fails after that each time, and passes alone or with {' and '.join(parts)} put back"
    if parts == [COMPILED_CODE]:
        finding.confirmed = "it fails after that each time, and passes alone or after a reset"
        finding.workaround = "call torch.compiler.reset() between tests"
