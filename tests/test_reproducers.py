"""Reproducers for faults in the real compiler. Each is run again here, away from its project."""

import os
import re
import shutil
import signal
import sys

import pytest

from pytest_gpudebug.diagnosis.finding import Finding
from pytest_gpudebug.failures import Failure
from pytest_gpudebug.report import bug_report

SUITE = """
    import pytest
    import torch
    import torch._inductor.config
    import torch._inductor.decomposition
    from torch import nn
    from torch.testing import assert_close

    pytestmark = pytest.mark.compile_bisect
    torch._inductor.config.cpp.inject_log1p_bug_TESTING_ONLY = "accuracy"
    torch._inductor.config.max_fusion_size = 63
    torch._inductor.decomposition.decompositions[torch.ops.aten.erfinv.default] = lambda x: x + 1

    def test_values():
        def f(x, weight):
            y = (x @ weight).abs()
            y = torch.log1p(y)
            return y.t()
        args = torch.randn(300, 8), torch.randn(8, 500)
        assert_close(torch.compile(f)(*args), f(*args))

    def test_compile_error():
        def f(x):
            return torch.relu(x.t() - 3)
        torch.compile(f, options={"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"})(torch.ones(2, 3))

    def test_planted():
        def f(x):
            return x.erfinv()
        x = torch.rand(4)
        assert_close(torch.compile(f, backend="aot_eager_decomp_partition")(x), f(x))

    def test_dynamo():
        def f(x):
            api_token = "hunter2"
            note = "```"
            return x + torch.compiler.is_compiling()
        assert_close(torch.compile(f, backend="eager")(torch.ones(2)), f(torch.ones(2)))
"""

# A backend with faults of its own, installed as a third party's would be.
BACKEND = """
    import os, signal

    import torch

    @torch._dynamo.register_backend
    def shaky(gm, inputs):
        methods = {node.target for node in gm.graph.find_nodes(op="call_method")}

        def run(*args):
            if "flip" in methods and args[-1].isnan().any():
                os.kill(os.getpid(), signal.SIGFPE)
            outputs = gm(*args)
            if "erf" in methods and outputs[0].requires_grad:
                return [2 * y - y.detach() for y in outputs]
            return outputs

        def stale(*args):
            kept.setdefault("first", gm(*args))
            return kept["first"] if not args[0].is_contiguous() else gm(*args)

        kept = {}
        return stale if "cumsum" in methods else run
"""

ON_THE_BACKEND = """
    import pytest, shaky_backend, torch
    from torch.testing import assert_close

    def test_unasked():
        assert not torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(1))

    @pytest.mark.gpudebug(reproducer=True)
    def test_crash():
        def f(x):
            return (x - 5).flip(0).sin()
        def g(x):
            return f(x * 2)
        x = torch.rand(400)
        x[7] = torch.nan
        torch.compile(g, backend="shaky")(x)

    @pytest.mark.gpudebug(reproducer=True)
    def test_gradient():
        def f(x):
            return (x.sin() * 3).erf()
        x = torch.linspace(0, 0.3, 20, requires_grad=True)
        fast = torch.compile(f, backend="shaky")
        assert_close(torch.autograd.grad(fast(x).sum(), x), torch.autograd.grad(f(x).sum(), x))

    @pytest.mark.gpudebug(reproducer=True)
    def test_second_call():
        def f(x):
            return x.cumsum(0)
        fast = torch.compile(f, backend="shaky")
        for start in (0, 1):
            x = torch.arange(12.0)[start::2]
            assert_close(fast(x), f(x))
"""


class Reduced:
    def __init__(self, project, run, name):
        self.project, self.entry = project, run[name]
        self.folder = run.folder / self.entry["evidence"]
        self.files = {path.name: path.read_text(errors="replace") for path in self.folder.iterdir() if path.is_file()}
        self.notes = "\n".join(self.entry["notes"])

    def run_alone(self, elsewhere, *args, edit=lambda source: source, **environ):
        shutil.copytree(self.folder, elsewhere.path, dirs_exist_ok=True)
        elsewhere.write("repro.py", edit(self.files["repro.py"]))
        return elsewhere.shell([sys.executable, "repro.py", *args], **environ)


@pytest.fixture(scope="module")
def reduced(new_project):
    project = new_project()
    project.write("test_faults.py", SUITE)
    project.write("site-packages/shaky_backend.py", BACKEND)
    project.write("test_backend.py", ON_THE_BACKEND)
    paths = [str(project.path / "site-packages"), project.environ.get("PYTHONPATH", "")]
    project.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    run = project.run("--gpudebug=auto", "--tb=no")
    return lambda name: Reduced(project, run, name)


def test_wrong_values_are_reduced_to_one_op_and_a_small_seeded_input(reduced, project):
    values = reduced("test_values")
    assert values.entry["cause"] == "inductor"
    assert values.entry["facts"]["reproducer"] == {"script": "repro.py", "ops": 1, "ops_before": 4}
    source = values.files["repro.py"]
    assert "torch.rand(" in source
    assert [word for word in ("500", "inputs.pt", "max_fusion_size", "set_num_threads") if word in source] == []
    alone = values.run_alone(project)
    assert alone.status == 1
    assert "Tensor-likes are not close" in alone.output


def test_the_script_passes_once_the_fault_is_gone(reduced, project):
    mended = reduced("test_values").run_alone(project, edit=lambda source: source.replace('"accuracy"', "None"))
    assert mended.status == 0
    assert "passed" in mended.output.splitlines()


def test_the_report_has_the_script_its_output_and_versions_and_no_folders(reduced):
    values = reduced("test_values")
    report = values.files["bug-report.md"]
    assert report.startswith("# Inductor miscompiles aten.log1p")
    assert f"```python\n{values.files['repro.py']}```" in report
    assert "Mismatched elements" in report
    assert "| inductor | fail |" in report
    assert re.search(r"- torch: .?\d\.\d+", report)
    assert [folder for folder in (values.project.path.parent, sys.prefix) if str(folder) in report] == []


def test_a_compile_error_keeps_the_option_that_it_needs(reduced):
    error = reduced("test_compile_error")
    assert error.entry["facts"]["reproducer"]["ops"] == 1
    assert re.findall(r"config\.(\S+) =", error.files["repro.py"]) == ["cpp.inject_relu_bug_TESTING_ONLY"]
    assert re.search(r"main\.cpp:\d+:\d+: error: ", error.files["bug-report.md"])
    assert "raises CppCompileError" in error.files["bug-report.md"]
    assert error.files["repro.py"].startswith('"""A fault under torch.compile: `python repro.py` fails, and ')


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_crash_that_needs_the_tests_values_has_them_beside_the_script(reduced, project):
    crash = reduced("test_crash")
    assert crash.entry["facts"]["reproducer"] == {"script": "repro.py", "ops": 1, "ops_before": 4}
    assert "inputs.pt" in crash.files
    assert crash.run_alone(project, PYTHONPATH=crash.project.environ["PYTHONPATH"]).status == -signal.SIGFPE


def test_a_wrong_gradient_is_what_the_script_compares(reduced):
    gradient = reduced("test_gradient")
    assert gradient.entry["facts"]["reproducer"]["ops"] == 1
    assert "The failure occurred for item ['gradients']" in gradient.files["bug-report.md"]


def test_a_fault_on_the_second_call_keeps_both_calls_and_their_strides(reduced):
    source = reduced("test_second_call").files["repro.py"]
    assert re.findall(r"as_strided\((.*)\)", source) == ["(6,), (2,), 0", "(6,), (2,), 1"]


def test_the_projects_own_fault_gets_no_script_and_no_report(reduced):
    planted = reduced("test_planted")
    assert planted.entry["cause"] == "decomposition"
    assert "reproducer" not in planted.entry["facts"]
    assert not {"repro.py", "bug-report.md"} & planted.files.keys()
    assert re.search(r"no standalone script: .*project.*the decomposition of aten\.erfinv", planted.notes)


def test_a_dynamo_fault_gets_a_report_with_the_source_and_no_script(reduced):
    dynamo = reduced("test_dynamo")
    report = dynamo.files["bug-report.md"]
    assert "repro.py" not in dynamo.files
    assert "no standalone script" in dynamo.notes
    assert "is_compiling()  # <--" in report
    assert report.count("def test_dynamo") == 1
    assert "````python" in report
    assert "hunter2" not in report


def test_user_text_is_not_markup():
    finding = Finding("backend", "The backend '<b>@all</b>' miscompiles __add__", confirmed="`x` is *off*")
    report = bug_report.render(finding, Failure("call", "exception", "Error", "```\n# no title"), {}, {}, "", None)
    assert report.startswith("# The backend `'<b>@all</b>'` miscompiles `__add__`\n")
    assert "`` `x` `` is `*off*`" in report
    assert "````text\nError: ```\n# no title\n````" in report


@pytest.mark.parametrize(
    ("message", "is_kept"),
    [
        ("report it at https://github.com/pytorch/pytorch/issues", True),
        ("see https://meta-pytorch.github.io/compile-graph-break-site/gb/gb0001.html", True),
        ("cannot fetch https://me:hunter2@example.com/pytorch_model.bin", False),
        ("pytorch_model.bin needs hf_hunter2hunter2", False),
    ],
)
def test_a_line_that_names_pytorch_may_still_hold_a_secret(message, is_kept):
    report = bug_report.render(Finding("dynamo", ""), Failure("call", "exception", "Error", message), {}, {}, "", None)
    assert (message in report, "hunter2" in report) == (is_kept, False)


def test_auto_does_not_reduce_unasked(reduced):
    unasked = reduced("test_unasked")
    assert unasked.entry["cause"] == "dynamo"
    assert "bug-report.md" not in unasked.files
