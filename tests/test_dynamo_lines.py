"""The Dynamo line search, which depends on the bytecode of each Python version."""

import json
import re
import sys

import pytest

# Each marked line appends its marker to the trace, with whether Dynamo traced it.
FUNCTIONS = """
    import contextlib
    import torch
    from torch.compiler import is_compiling

    def for_loop(x, trace):
        for index, scale in enumerate([2, 3]):
            trace.append(("for", index, is_compiling()))  # for
            x = x * scale
        return x

    def nested_loops(x, trace):
        for row in range(2):
            for column, scale in zip((0, 1), {2: 0, 3: 0}):
                if row == column:
                    continue
                trace.append(("nested", row, is_compiling()))  # nested
                x = x * scale
        return x

    LAYERS = torch.nn.ModuleDict({"a": torch.nn.ReLU(), "b": torch.nn.Tanh()})

    def module_loop(x, trace):
        for index, (name, layer) in enumerate(LAYERS.items()):
            trace.append(("module", index, name, is_compiling()))  # module
            x = layer(x)
        return x

    def while_loop(x, trace):
        index = 0
        while index < 2:
            trace.append(("while", index, is_compiling()))  # while
            x, index = x * 2, index + 1
        return x

    def with_blocks(x, trace):
        with torch.no_grad():
            for index in range(2):
                with torch.enable_grad(), torch.autocast("cpu"):
                    trace.append(("inner", (x @ x).dtype, index, (x * 2).requires_grad, is_compiling()))  # inner
            trace.append(("outer with", (x @ x).dtype, (x * 2).requires_grad, is_compiling()))  # outer with
        return x * 2

    def with_in_try(x, trace):
        context = torch.no_grad()
        try:
            with context:
                trace.append(("try", (x * 2).requires_grad, is_compiling()))  # try
                raise KeyError
        except KeyError:
            x = x + 1
        return x * 2

    def callee(x, trace, scale):
        for index in range(1):
            with torch.no_grad():
                trace.append(("callee", scale, (x * 2).requires_grad, is_compiling()))  # callee
        return x * scale

    def call_in_loop(x, trace):
        for scale in (2, 3):
            trace.append(("before call", scale, is_compiling()))  # before call
            x = callee(x, trace, scale=scale) + len([trace.append(("after call", scale, is_compiling()))])  # after call
        return x

    def call_in_with(x, trace):
        with torch.autocast("cpu"):
            x = callee(x, trace, 2)
            trace.append(("resumed", (x @ x).dtype, is_compiling()))  # resumed
        return x

    def call_in_comprehension(x, trace):
        trace.append(("first", is_compiling()))  # first
        return sum([callee(x, trace, scale) for scale in (2, 3)])

    @contextlib.contextmanager
    def own_context():
        yield

    def call_in_own_context(x, trace):
        with own_context():  # own context
            trace.append(("own context", is_compiling()))
            x = callee(x, trace, 2)
        return x

    def generator_loop(x, trace):
        for index, scale in ((n, n + 2) for n in (0, 1) if not trace.append(("next", False))):  # generator
            trace.append(("generator", index, is_compiling()))
            x = x * scale
        return x
"""
NAMES = re.findall(r"def (\w+)\(x, trace\):", FUNCTIONS)
# Stops at every step in turn, with all later steps disabled, as the search does.
SWEEP = """
    import json, sys, types
    import torch
    from pytest_gpudebug.stacks.torch import dynamo_lines
    import functions

    steps, disabled, events = {}, set(), []
    log = types.SimpleNamespace(write=lambda event, **details: events.append(details))
    is_enabled = lambda step: steps.setdefault(step, step) not in disabled
    dynamo_lines.install(types.SimpleNamespace(log=log, takes=is_enabled))

    def run_function(function):
        torch.compiler.reset()
        trace = []
        result = function(torch.ones(2, 2, requires_grad=True), trace)
        state = result.requires_grad, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        torch.set_grad_enabled(True)
        return repr((result.tolist(), state, [entry[:-1] for entry in trace])), trace

    report = {}
    for name in sys.argv[1:]:
        function = getattr(functions, name)
        steps.clear(), disabled.clear(), events.clear()
        compiled = torch.compile(function, backend="eager", dynamic=False)
        run_function(compiled)
        recorded, stops = list(steps), []
        for count in range(len(recorded) + 1):
            disabled.clear(), disabled.update(recorded[count:])
            result, trace = run_function(compiled)
            traced = [[entry[0], index] for index, entry in enumerate(trace) if entry[-1]]
            stops.append({"result": result, "traced": traced, "last_line": count and recorded[count - 1].line})
        expected, trace = run_function(function)
        markers = sorted({entry[0] for entry in trace} - {"next"})
        report[name] = {"expected": expected, "markers": markers, "stops": stops, "events": events[:]}
    json.dump(report, open("sweep.json", "w"))
"""


@pytest.fixture(scope="module")
def sweep(new_project):
    project = new_project()
    project.write("functions.py", FUNCTIONS)
    project.write("sweep.py", SWEEP)
    assert project.shell([sys.executable, "sweep.py", *NAMES]).status == 0
    return project, json.loads(project.read("sweep.json"))


@pytest.mark.parametrize("name", NAMES)
def test_python_resumes_correctly_at_every_step(sweep, name):
    report = sweep[1][name]
    assert ({stop["result"] for stop in report["stops"]}, report["events"]) == ({report["expected"]}, [])


@pytest.mark.parametrize("name", NAMES)
def test_each_line_is_traced_from_its_own_step_on(sweep, name):
    project, report = sweep[0], sweep[1][name]
    previous, located = set(), set()
    for stop in report["stops"]:
        traced = set(map(tuple, stop["traced"]))
        assert traced >= previous, stop
        located |= {(marker, stop["last_line"]) for marker, _ in traced - previous}
        previous = traced
    assert located == {(marker, project.line("functions.py", marker)) for marker in report["markers"]}


SUITE = """
    import torch
    from torch.compiler import is_compiling

    def check(function):
        x = torch.ones(2)
        assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))

    def scale(x):
        y = x * 2
        return y - 1

    def test_late_iteration():
        def function(x):
            with torch.no_grad():
                for index in range(10):
                    x = x + (is_compiling() and index == 9)  # late_iteration
                    x = scale(x)
            return x
        check(function)

    def test_except_clause():
        def function(x):
            try:
                x = x * {}["scale"]  # raises
            except KeyError:
                x = x + is_compiling()
            return x
        check(function)

    def test_inlined_method():
        sizes = []
        class Recorder:
            def record_size(self, x):
                sizes.append(len(x) + is_compiling())  # inlined_method
        def function(x):
            Recorder().record_size(x)
            return x * 2
        torch.compile(function, backend="eager")(torch.ones(2))
        assert sizes == [2]
"""


def test_the_diagnosis_names_the_line_inside_blocks_and_callees(project):
    project.write("test_a.py", SUITE)
    run = project.run("--gpudebug=auto")
    for name in ("late_iteration", "inlined_method"):
        entry = run[f"test_{name}"]
        assert (entry["cause"], entry["culprit"]["line"]) == ("dynamo", project.line("test_a.py", name))
    entry = run["test_except_clause"]
    assert (entry["cause"], entry["culprit"]["line"]) == ("dynamo", None)
    assert f"raises at test_a.py:{project.line('test_a.py', 'raises')}" in "".join(entry["notes"])
