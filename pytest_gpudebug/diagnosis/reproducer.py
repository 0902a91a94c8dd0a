"""Reduces a compiler fault to a script that needs only torch."""

from __future__ import annotations

import linecache
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..report import bug_report
from ..stacks import docc
from ..stacks.torch import BACKENDS
from ..stacks.torch.reducing.programs import SAME_DRAWS, SCRIPT, Program, Recipe
from ..trials.spec import OutOfTime, Switches
from . import observations
from .attempts import MOST_DATA_BYTES, Attempts, Script, mismatch
from .finding import Finding
from .inquiry import AS_WRITTEN, Inquiry, Verdict
from .reduction import Reduction

_REPORT = "bug-report.md"
_RUNGS = {"inductor": BACKENDS[:1], "decomposition": BACKENDS[1:2], "aot_autograd": BACKENDS[2:0:-1]}
_SECONDS_TO_REDUCE = 120
_MOST_GRAPHS = 4
_CALLS_TO_CORRUPT, _FEW_OPS = 20, 5
# Inductor often differs from eager in these, so they explain only a failure that speaks of them.
_MINOR_ASPECTS = {"strides": r"stride|contiguous|memory_format", "signs of zero": r"signbit|copysign|-0\.0?\b"}
_STEERS_THE_COMPILER = re.compile(
    r"(TORCHINDUCTOR|TORCHDYNAMO|INDUCTOR|TRITON|ATEN|ONEDNN|CUBLAS|DOCC)_(?!.*CACHE)\w+=[^/\\]*"
)


def applies(finding: Finding) -> bool:
    # A limit that the program runs into is nobody's bug, and neither is a missing C++ compiler.
    return finding.cause in (*_RUNGS, "backend", "dynamo") and finding.subsystem not in (
        "recompile_limit",
        "toolchain",
        "any_op",
    )


def make(inquiry: Inquiry) -> None:
    """Adds to `inquiry.finding`: its files, facts and notes."""
    maker = _Maker(inquiry)
    try:
        maker.work()
    except OutOfTime:
        maker.conclude(out_of_time=True)
        raise
    maker.conclude()


class _Maker:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._finding = inquiry, inquiry.finding
        self._attempts = Attempts(inquiry)
        failing = [name for name, verdict in inquiry.ladder.items() if verdict is Verdict.SAME]
        self._backend = next((name for name in _RUNGS.get(self._finding.cause, ()) if name in failing), failing[0])
        below = list(inquiry.ladder.items())[list(inquiry.ladder).index(self._backend) :]
        self._control = next((name for name, end in below if end is Verdict.PASS and name in BACKENDS), BACKENDS[-1])
        self._file = self._guilty_file()
        self._site = f"{self._file}:{self._finding.line}" if self._file else ""
        self._machine: dict[str, str] = {}
        self._graphs: list[dict[str, Any]] = []
        self._ops_before = 0
        self._found: list[Script] = []
        self._checks: list[tuple[Script, Future[tuple[bool | None, str]]]] = []

    def work(self) -> None:
        self._capture()
        if self._finding.cause == "dynamo" or self._is_own_backend():
            return
        deadline = time.monotonic() + _SECONDS_TO_REDUCE
        # A new interpreter is slow to start, so checks run beside the search. One is then at hand if time runs out.
        checker = ThreadPoolExecutor(1)
        try:
            for script in self._scripts(deadline):
                self._found.append(script)
                if self._is_worth_a_check(script):
                    self._checks.append((script, checker.submit(self._attempts.alone, script)))
                if time.monotonic() > deadline or self._ends() == [None]:
                    break
            self._check_the_smallest(checker)
        finally:
            checker.shutdown(wait=False, cancel_futures=True)

    def conclude(self, out_of_time: bool = False) -> None:
        finding = self._finding
        done = [(script, check.result()) for script, check in self._checks if _has_result(check)]
        if good := [(script, output) for script, (same, output) in done if same]:
            script, output = max(good, key=lambda each: self._found.index(each[0]))
            finding.files |= {SCRIPT: script.source.encode(), **script.files}
            finding.facts["reproducer"] = {"script": SCRIPT, "ops": script.ops, "ops_before": self._ops_before}
            size = f"{script.ops} of the graph's {self._ops_before} ops"
            finding.notes.append(f"reproducer: {SCRIPT} ({size}) fails by itself; {_REPORT} is ready to paste")
            self._report(bug_report.Script(script.source, list(script.files), _how(script), output, self._control))
        elif out_of_time:
            finding.notes.append("no standalone script: none was checked before time ran out")
        elif finding.cause == "dynamo":
            finding.notes.append(
                f"no standalone script: the fault is in tracing Python, which a graph does not show; "
                f"{_REPORT} quotes your source"
            )
            self._report(None)
        else:
            finding.notes.append(f"no standalone script: {self._why_none()}")

    def _guilty_file(self) -> str:
        steps = (event["step"] for result in self._inquiry.results.values() for event in result.all("step"))
        files = {*(step["file"] for step in steps), (self._inquiry.failure.origin or [None])[0]}
        return next((file for file in files if file and self._inquiry.path(file) == self._finding.file), "")

    def _capture(self) -> None:
        inquiry = self._inquiry
        trial = AS_WRITTEN if self._backend == next(iter(inquiry.ladder)) else Switches(self._backend)
        # The line of a stale graph, or of a pass's work, may be in no graph of this trial.
        for site in dict.fromkeys((self._site, "")):
            result = inquiry.trials.run(inquiry.as_run(trial.but(probe="capture", subject=site)))
            self._machine = next((event["about"] for event in reversed(result.all("machine"))), {})
            # The graph that was called last is the one that went wrong, unless memory was corrupted earlier.
            self._graphs = list({event["program"]: event for event in reversed(result.all("captured"))}.values())
            if self._graphs or self._finding.cause == "dynamo":
                return

    def _is_own_backend(self) -> bool:
        return self._backend not in BACKENDS and not any(graph["package"] for graph in self._graphs)

    def _scripts(self, deadline: float) -> Iterator[Script]:
        for graph in self._graphs[:_MOST_GRAPHS]:
            program = Program.load(graph["program"])
            reduction = Reduction(self._attempts, program, self._site, self._finding.op)
            for number, whole in enumerate(self._variants(graph, program)):
                if time.monotonic() > deadline:
                    return
                if script := reduction.first(whole, thorough=not number):
                    self._ops_before = program.ops
                    yield script
                    yield from reduction.smaller(script)
                    return

    def _variants(self, graph: dict[str, Any], program: Program) -> Iterator[Recipe]:
        """The whole graph, called in the likeliest way first."""
        inquiry = self._inquiry
        environ = (f"{name}={value}" for name, value in inquiry.case.environ.items())
        draws = bool(observations.seen(inquiry, "draws")) and SAME_DRAWS not in program.settings
        seen_backward = observations.in_backward(inquiry)
        target = docc.target_of(self._backend)
        whole = Recipe(
            graph["program"],
            docc.NAME if target else self._backend,
            self._control,
            keep=(),
            calls=tuple(program.calls),
            settings=(*program.settings, *[SAME_DRAWS] * draws),
            contexts=tuple(program.contexts),
            environ=tuple(filter(_STEERS_THE_COMPILER.fullmatch, environ)),
            package=None if self._backend in BACKENDS else graph["package"],
            target=target and target.partition(",")[0],
            backward=program.needs_grad and (self._finding.backward if seen_backward is None else seen_backward),
            needs_grad=program.needs_grad,
            dynamic="" if not program.dynamic else "marked" if all(program.dynamic.values()) else "all",
            repeats=_CALLS_TO_CORRUPT * inquiry.failure.corrupts_memory,
        )
        yield whole
        if program.needs_grad and seen_backward is None:
            yield whole.but(backward=not whole.backward)
        if whole.dynamic == "marked":
            yield whole.but(dynamic="all")
        if seen_backward is None and not inquiry.failure.in_compiler and inquiry.failure.symptom != "crash":
            yield whole.but(aspect="aliases")
            lines = [linecache.getline(*frame) for frame in inquiry.failure.place[-1:]]
            said = " ".join([inquiry.failure.message, *lines])
            yield from (whole.but(aspect=name) for name, words in _MINOR_ASPECTS.items() if re.search(words, said))

    def _is_worth_a_check(self, script: Script) -> bool:
        if script.data_bytes > MOST_DATA_BYTES:
            return False
        if not self._checks:
            return True
        last, check = self._checks[-1]
        return check.done() and last.ops > _FEW_OPS and script.ops <= last.ops * 3 / 4

    def _ends(self) -> list[bool | None]:
        return [check.result()[0] for _, check in self._checks if _has_result(check)]

    def _check_the_smallest(self, checker: ThreadPoolExecutor) -> None:
        """If it does not hold, go back: a step may have kept the failure only by chance."""
        fit = [script for script in self._found if script.data_bytes <= MOST_DATA_BYTES]
        for script in fit[:-4:-1]:
            if self._checks[0][1].result()[0] is None and not script.failure.corrupts_memory:
                return
            if (check := next((check for each, check in self._checks if each is script), None)) is None:
                self._checks.append((script, check := checker.submit(self._attempts.alone, script)))
            if check.result()[0]:
                return

    def _why_none(self) -> str:
        if self._is_own_backend() and self._graphs:
            return f"the backend {self._backend!r} is part of the project, so this is not a bug to report to PyTorch"
        if not self._graphs:
            return "the graph and its inputs could not be saved"
        if not self._found and not self._attempts.ran:
            return f"the graph could not be run outside the test ({self._attempts.obstacle})"
        if self._found and not self._checks:
            return f"the fault needs more than {MOST_DATA_BYTES >> 20} MB of the test's own values"
        if False in self._ends() or any(script.failure.corrupts_memory for script in self._found):
            return "the graph did not fail in the same way each time that it ran with torch alone"
        own = list(dict.fromkeys(name for graph in self._graphs for name in graph["own"]))
        changes = f" (it sets {', '.join(own[:3])}{', ...' * (len(own) > 3)})" * bool(own)
        if self._found:
            return (
                f"the graph fails with the project loaded and passes with torch alone, so look in the project{changes}"
            )
        return f"its graph alone does not fail that way, so the fault needs more of the test or the project{changes}"

    def _report(self, script: bug_report.Script | None) -> None:
        inquiry = self._inquiry
        ladder = {name: verdict.value for name, verdict in inquiry.ladder.items()}
        text = bug_report.render(self._finding, inquiry.failure, ladder, self._machine, self._file, script)
        self._finding.files[_REPORT] = text.encode("utf-8", "replace")


def _has_result(check: Future[Any]) -> bool:
    return check.done() and not check.cancelled() and check.exception() is None


def _how(script: Script) -> str:
    recipe, differs = script.recipe, mismatch(script.failure)
    if script.failure.symptom == "crash":
        return f"kills the process ({script.failure.kind})"
    if differs == "error":
        return "does not raise, where eager does"
    if differs == "values":
        return f"gives other {recipe.aspect or ('gradients' if recipe.backward else 'values')} than eager"
    return f"gives another {differs} than eager" if differs else f"raises {script.failure.kind}"
