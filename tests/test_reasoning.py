"""The diagnosis's logic on its own, against trial results given by a rule."""

import json
import math
import random
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpudebug.cases import Case
from pytest_gpudebug.diagnosis import chance, reproduction, search
from pytest_gpudebug.diagnosis.inquiry import Inquiry
from pytest_gpudebug.diagnosis.ladder import Diagnosis
from pytest_gpudebug.failures import Failure
from pytest_gpudebug.trials.spec import Result, Step, Switches

MISMATCH = Failure("call", "assertion", "AssertionError", "off by 0.5", (("test.py", 9),))
ELSEWHERE = Failure("call", "exception", "KeyError", "x", (("test.py", 3),))
CASE = Case("test.py::t", "test.py", "t", "", False, None, {}, traces={"compiler": True}, failure=MISMATCH)
GRAPH = {"event": "graph", "backend": "inductor", "cudagraphs": False, "inputs": []}
COMPILER_CAUSES = {"inductor", "decomposition", "aot_autograd", "dynamo", "backend"}
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


class Rule:
    """`rule(switches)` gives a trial's failure, or None for a pass."""

    overlapped = False

    def __init__(self, rule, events=lambda switches: [GRAPH]):
        self.rule, self.events = rule, events

    def run(self, switches):
        failure = self.rule(switches)
        return Result("failed" if failure else "passed", failure, events=self.events(switches))

    def expect(self, *trials):
        pass

    def close(self):
        pass


def cause(trials):
    diagnosis = Diagnosis(CASE, "/", lambda case, cold, alone: trials)
    diagnosis.run()
    return diagnosis.latest.finding.cause


def needing(guilty):
    """The failure needs all of these steps."""
    return Inquiry(CASE, Rule(lambda s: MISMATCH if set(guilty).isdisjoint(s.off) else None), "/", lambda: None)


def steps(count):
    return [Step("lowering", f"op{n}", "model.py", n + 1) for n in range(count)]


@quick
@given(st.data(), st.integers(1, 300))
def test_the_best_ranked_needed_step_is_found_in_few_trials(data, count):
    ranked = steps(count)
    guilty = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    inquiry = needing([ranked[n] for n in guilty])
    culprit, trial = search.most_suspect(inquiry, Switches(), ranked)
    assert (culprit, trial.off) == (ranked[min(guilty)], (culprit,))
    assert len(inquiry.results) <= 2 * math.log2(min(guilty) + 1) + 4


@quick
@given(st.data(), st.integers(1, 300))
def test_the_turning_point_is_the_last_needed_step(data, count):
    ordered = steps(count)
    guilty = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    assert search.turning_point(needing([ordered[n] for n in guilty]), Switches(), ordered) == max(guilty)


def test_no_step_is_blamed_if_none_mends_the_test_or_the_trials_break_otherwise():
    assert search.most_suspect(needing([]), Switches(), steps(9)) is None
    assert search.turning_point(needing([]), Switches(), steps(9)) is None
    breaks = Rule(lambda s: MISMATCH if not s.off else ELSEWHERE if len(s.off) < 5 else None)
    assert search.turning_point(Inquiry(CASE, breaks, "/", lambda: None), Switches(), steps(9)) is None


def test_each_edge_of_the_ladder_names_its_stage():
    ladder = [None, "aot_eager_decomp_partition", "aot_eager", "eager", "uncompiled"]
    found = [cause(Rule(lambda s, n=n: MISMATCH if s.rung in ladder[:n] else None)) for n in range(1, 6)]
    assert found == ["inductor", "aot_autograd", "aot_autograd", "dynamo", "not_compiler"]


def test_no_stage_is_blamed_when_a_lower_rung_fails_differently():
    for rung in ("uncompiled", "aot_eager_decomp_partition"):
        assert cause(Rule(lambda s, rung=rung: {None: MISMATCH, rung: ELSEWHERE}.get(s.rung))) == "inconclusive"


def test_a_pass_that_compiled_nothing_or_swallowed_an_error_is_no_pass():
    for instead in ([], [GRAPH, {"event": "backend_error"}], [GRAPH, {"event": "recompile_limit"}]):
        trials = Rule(lambda s: None if s.rung else MISMATCH, lambda s, e=instead: e if s.rung else [GRAPH])
        assert cause(trials) == "inconclusive"


def test_chance_is_almost_never_blamed_on_the_compiler():
    dice = random.Random(0)
    odds = [0.1, 0.3, 0.5, 0.7, 0.9] * 400
    causes = [cause(Rule(lambda s, p=p: MISMATCH if dice.random() < p else None)) for p in odds]
    assert sum(each in COMPILER_CAUSES for each in causes) <= 1
    assert causes.count("flaky") > len(causes) * 0.7


def test_recorded_cuda_errors_get_their_symptoms():
    recorded = json.loads((Path(__file__).parent / "recorded" / "faults.json").read_text())
    errors = {name: type(each["kind"], (RuntimeError,), {})(each["message"]) for name, each in recorded.items()}
    symptoms = {name: Failure.from_exception(error, "call").symptom for name, error in errors.items()}
    assert (symptoms.pop("out_of_memory"), symptoms.pop("no_deterministic_form")) == ("oom", "exception")
    assert set(symptoms.values()) == {"device_fault"}


def test_determinism_is_named_also_if_slow_first_trials_left_a_small_sample():
    class SlowAtFirst(Rule):
        def run(self, switches):
            result = super().run(switches)
            result.seconds = 2.7 if switches == Switches() else 0.9
            return result

    def atomics(switches):
        return None if switches.modes or ((switches.seed or 0) + switches.repeat) % 2 else MISMATCH

    case = CASE.failed(MISMATCH, traces={"torch": "2"})
    inquiry = Inquiry(case, SlowAtFirst(atomics), "/", lambda: None)
    chance.describe(inquiry)
    assert inquiry.finding.facts["flaky"] == {"failures": 3, "runs": 7, "settled_by": "determinism"}


class PartlyInvalid(Rule):
    """The rule may also return "invalid"."""

    def run(self, switches):
        return Result("timeout", reason="timed out") if self.rule(switches) == "invalid" else super().run(switches)


def test_invalid_trials_are_not_counted_as_runs():
    def create_inquiry(rule, case=CASE):
        return Inquiry(case, PartlyInvalid(rule), "/", lambda: None)

    flaky = create_inquiry(lambda s: "invalid" if s.seed else MISMATCH if s.repeat == 1 else None)
    assert reproduction.not_reproduced(flaky).summary == "the test is flaky: it failed in 1 of 5 clean runs"
    steady = create_inquiry(lambda s: "invalid" if (s.seed or 0) > 2 else MISMATCH)
    assert reproduction.without_compiler(steady).confirmed == "it failed in all of 3 such runs, whatever the seed"

    def fail_without_determinism(switches):
        if switches.modes or switches.seed == 1 or switches.repeat >= 100:
            return None
        return "invalid" if switches.repeat % 2 else MISMATCH

    nondeterministic = create_inquiry(fail_without_determinism, CASE.failed(MISMATCH, traces={"torch": "2"}))
    chance.describe(nondeterministic)
    assert nondeterministic.finding.confirmed == "with them it passed in all of 17 runs, and without in 0 of 8"


def test_the_thread_count_control_starts_cold_if_only_a_cold_start_reproduces():
    case = CASE.failed(MISMATCH, traces={"torch": "2"}, conditions={"threads": 1, "first_threads": 4})
    control_starts = []

    def open_trials(case, cold, alone):
        if case.conditions["threads"] == 4:
            control_starts.append(cold)
        return Rule(lambda s: MISMATCH if cold else None, lambda s: [])

    diagnosis = Diagnosis(case, "/", open_trials)
    diagnosis.run()
    assert (control_starts, diagnosis.latest.finding.cause) == ([True], "not_compiler")


def diagnose_gpu_failure(rule, failure=MISMATCH, events=lambda switches: [GRAPH], **traces):
    """Return the finding and the number of trials that set the variable. `rule` also receives its value."""
    traces = {"torch": "2", "gpu": True, "native_jit_ops": ["aten.bmm"], **traces}

    def get_value(switches):
        return dict(switches.variables).get("TORCH_DISABLE_NATIVE_JIT")

    trials = Rule(lambda switches: rule(switches, get_value(switches)), events)
    diagnosis = Diagnosis(CASE.failed(failure, traces=traces), "/", lambda case, cold, alone: trials)
    diagnosis.run()
    return diagnosis.latest.finding, sum(get_value(switches) is not None for switches in diagnosis.latest.results)


def fail_unless_disabled(switches, value):
    return None if value == "1" else MISMATCH


def test_a_native_jit_override_is_named_with_a_tested_workaround():
    finding, _ = diagnose_gpu_failure(fail_unless_disabled)
    assert (finding.cause, finding.op, finding.workaround) == ("native_jit", "aten.bmm", "TORCH_DISABLE_NATIVE_JIT=1")
    finding, _ = diagnose_gpu_failure(fail_unless_disabled, native_jit_ops=["aten.bmm", "aten.sum"], cute=True)
    assert (finding.cause, finding.op) == ("native_jit", None)
    finding, _ = diagnose_gpu_failure(lambda s, value: None if value == "1" and s.rung else MISMATCH)
    assert (finding.cause, finding.workaround) == ("native_jit", None)


def test_a_device_fault_in_a_native_jit_override_keeps_its_launch():
    fault = Failure("call", "device_fault", "RuntimeError", "CUDA error: device-side assert triggered")
    launch = {"event": "launch", "op": "aten.bmm", "backward": False, "place": ["/a.py", 3], "error": fault.message}
    finding, _ = diagnose_gpu_failure(lambda s, value: None if value == "1" else fault, fault, lambda s: [launch])
    assert (finding.cause, finding.line, finding.workaround) == ("kernel", 3, "TORCH_DISABLE_NATIVE_JIT=1")


@pytest.mark.parametrize(
    "rule",
    [
        lambda switches, value: None if value else MISMATCH,
        lambda switches, value: None if value == "1" and not switches.repeat else MISMATCH,
        lambda switches, value: ELSEWHERE if value == "1" else MISMATCH,
    ],
    ids=["any new interpreter passes", "one pass by chance", "another failure"],
)
def test_a_native_jit_override_is_not_named_without_confirmation(rule):
    finding, _ = diagnose_gpu_failure(rule)
    assert (finding.cause, finding.workaround) == ("not_compiler", None)


def test_native_jit_costs_one_trial_and_none_if_no_override_can_be_involved():
    assert diagnose_gpu_failure(lambda switches, value: MISMATCH)[1] == 1
    assert diagnose_gpu_failure(fail_unless_disabled, gpu=False)[1] == 0
    assert diagnose_gpu_failure(fail_unless_disabled, native_jit_ops=[])[1] == 0
    assert diagnose_gpu_failure(lambda switches, value: None if switches.rung else MISMATCH)[1] == 0


NATIVE_JIT_PROBE = """
import json, sys, torch
from pytest_gpudebug.stacks.torch import native_jit
triton_utils = sys.modules.get("torch._native.triton_utils")
if not hasattr(triton_utils, "_try_initialize_driver") or not triton_utils.runtime_available():
    sys.exit(77)
import triton
registry = torch._native.registry
registered = [node.op_symbol for graph in registry._graphs.values() for node in graph if node.dsl_name == "triton"]
# torch's own overrides need a GPU to run. This one is registered in the same way, for the CPU.
triton.runtime.driver.set_active(object())
triton_utils.register_op_override("aten", "lgamma", "CPU", lambda x: True, lambda x: x + 41)
registry._register_all_overrides()
before = native_jit.list_candidate_ops()
print(json.dumps([registered, before, torch.ones(1).lgamma().item(), native_jit.list_candidate_ops()]))
"""


def test_the_variable_removes_the_overrides_of_the_real_torch(project):
    def run_probe(value):
        run = project.shell([sys.executable, "-Wignore", "-c", NATIVE_JIT_PROBE], TORCH_DISABLE_NATIVE_JIT=value)
        if run.status == 77:
            pytest.skip("needs a CUDA build of torch 2.16 or later, with Triton")
        return json.loads(run.output.splitlines()[0])

    registered, ops_before_call, result, ops_after_call = run_probe("0")
    assert ("bmm" in registered, ops_before_call, result, "aten.lgamma" in ops_after_call) == (True, [], 42, True)
    assert run_probe("1") == [[], [], 0, []]
