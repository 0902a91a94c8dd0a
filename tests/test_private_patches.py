"""Patches of torch's private names still have their effect.

These are the patches whose loss no other test would notice: they save time, isolate caches, or act only on a GPU.
"""

import re

import pytest

# One process, in the order of a trial's life. The patches are permanent, so the tests depend on this order.
SUITE = r"""
    import ast, json, os, re, types
    from pathlib import Path
    import pytest, torch, torch._inductor.compile_fx
    from torch._inductor import codecache, config, cpu_vec_isa, pattern_matcher as patterns
    from torch._inductor.virtualized import V
    from torch.fx.passes.graph_transform_observer import GraphTransformObserver

    import pytest_gpudebug
    from pytest_gpudebug.stacks import hooks
    from pytest_gpudebug.stacks.torch import caches, configs, footprints, passes, ranks, state, trial
    from pytest_gpudebug.stacks.torch import warmup, workarounds
    from pytest_gpudebug.stacks.torch.compiles.ledger import Ledger
    from pytest_gpudebug.stacks.torch.memory import cuda
    from pytest_gpudebug.trials import events
    from pytest_gpudebug.trials.spec import Result, Step, Switches

    USER_CACHE, TRIAL_CACHE = Path(os.environ["GPUDEBUG_USERS_CACHE"]), Path(os.environ["GPUDEBUG_CACHE"])
    IS_LATEST = torch.__version__ >= "2.16"
    aten = torch.ops.aten
    # The real probes and precompiled header take many seconds to build.
    config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers, config.compile_threads = False, False, 1

    class ScalarISA(cpu_vec_isa.VecISA):
        _macro, _arch_flags = [], ""

    def build_samples():
        assert ScalarISA().check_build('extern "C" void probe() {}')
        codecache.CppCodeCache.cache_clear()
        library = codecache.CppCodeCache.load('extern "C" void kernel() {}')
        codecache._precompile_header.cache_clear()
        return Path(library._name), Path(codecache._precompile_header("stddef.h", "", device_type="cpu"))

    def list_files(directory, pattern="*"):
        return sorted(path for path in directory.rglob(pattern) if path.is_file())

    def test_every_private_path_resolves():
        sources = (ast.parse(path.read_bytes()) for path in Path(pytest_gpudebug.__file__).parent.rglob("*.py"))
        nodes = [node for tree in sources for node in ast.walk(tree)]
        fragments = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        texts = {str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in fragments}
        paths = {text for text in texts if re.fullmatch(r"torch[\w.]*:[\w.]*\w", text)}
        paths = {path for path in paths if torch.version.cuda or not path.startswith("torch._C:_cuda")}
        assert len(paths) > 30
        # An older torch may lack a name that is optional.
        for path in paths if IS_LATEST else ():
            hooks.find(path)

    def test_every_c10d_op_is_logged_or_excluded():
        names = {schema.name for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("c10d::")}
        # check_for_nan sends nothing.
        assert {name.removeprefix("c10d::") for name in names} - {"check_for_nan"} <= set(ranks._OPS)
        assert "c10d::allreduce_" in names

    def test_allocator_functions_are_called_through_the_patched_names():
        callers = (
            torch.cuda.memory.reset_peak_memory_stats, torch.accelerator.reset_peak_memory_stats,
            torch.cuda.memory._record_memory_history_impl, torch.cuda.memory._record_memory_history_legacy,
        )
        for caller, path in zip(callers, (*cuda._PEAK_RESETS, *cuda._RECORDERS), strict=True):
            assert path.partition(":")[2] in caller.__code__.co_names

    def test_kernel_synchronization_is_skipped_during_graph_capture(monkeypatch):
        from torch._inductor.codegen import common, triton, wrapper
        monkeypatch.setattr(state, "has_cuda", lambda: True)
        lines, code = [], object.__new__(wrapper.PythonWrapperCodegen)
        code.writeline = lines.append
        device_ops = common.get_device_op_overrides("cuda")
        graph = types.SimpleNamespace(cpp_wrapper=False, wrapper_code=code, device_ops=device_ops)
        with configs.synchronised_kernels(), V.set_graph_handler(graph):
            triton.TritonScheduling.codegen_sync(None)
        assert lines == ["torch.cuda.is_current_stream_capturing() or torch.cuda.synchronize()"]

    def test_a_footprint_has_the_backend():
        with footprints.noted() as ops, torch.compiler.set_stance("force_eager"):
            torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
        assert ("aot_eager[]", "", None, True) in ops

    def test_a_shape_profile_hides_no_recompile():
        def compile_two_sizes():
            torch._dynamo.reset()
            compiled = torch.compile(lambda x: x + 1, backend="eager")
            compiled(torch.ones(2)), compiled(torch.ones(3))
        with torch.compiler.config.patch(job_id="job"):
            compile_two_sizes()
            assert list_files(USER_CACHE, "code_state*")
            with Ledger().open() as ledger:
                compile_two_sizes()
        assert len(ledger.own.recompiles) == 1

    def test_probes_kernels_and_headers_come_from_the_users_cache():
        user_library, user_header = build_samples()
        with user_library.open("ab") as file:
            file.write(b"marker")
        user_files = list_files(USER_CACHE) + list_files(user_header.parent)
        caches.isolate(), caches.pin()
        assert caches.borrow_headers() and caches.has_cpp_kernels()
        library, header = build_samples()
        assert list_files(TRIAL_CACHE, "*.so") == [library] and library.read_bytes().endswith(b"marker")
        assert header.is_relative_to(TRIAL_CACHE)
        assert [path.is_symlink() for path in header.parent.glob("*ch")] == [True]
        assert list_files(USER_CACHE) + list_files(user_header.parent) == user_files

    def test_scripts_get_the_users_probes(monkeypatch, tmp_path):
        monkeypatch.setenv("GPUDEBUG_SCRIPT_TMP", str(tmp_path))
        caches.prepare_for_scripts()
        assert len(list_files(TRIAL_CACHE, "*.so")) == 2

    def test_the_warm_up_steps_raise_no_error():
        # The fork server suppresses their errors.
        warmup._compile_nothing()
        warmup._check_toolchain()
        if torch.utils._triton.has_triton_package():
            warmup._prepare_triton()

    @pytest.fixture(scope="module")
    def read_trial(tmp_path_factory):
        directory = tmp_path_factory.mktemp("trial")
        disabled = Step.every("lowering"), Step("rewrite", "passes respecialize_current_device")
        trial.install(Switches(off=disabled), events.Log(directory / "events"), directory, None)
        return lambda: Result("passed", events=events.read(directory / "events"))

    def test_a_graph_cache_that_a_test_enables_is_private(read_trial):
        shared_files = [list_files(TRIAL_CACHE / name) for name in ("fxgraph", "aotautograd")]
        torch.compile(lambda x: x.t())(torch.ones(2, 2))
        assert not list(TRIAL_CACHE.glob("graphs-*/*/*"))
        with config.patch(fx_graph_cache=True), torch._functorch.config.patch(enable_autograd_cache=True):
            torch.compile(lambda x: x.t())(torch.ones(3, 3))
        assert [bool(list_files(path)) for path in TRIAL_CACHE.glob("graphs-*/*")] == [True, True]
        assert [list_files(TRIAL_CACHE / name) for name in ("fxgraph", "aotautograd")] == shared_files

    def test_a_compile_returns_to_the_trials_cache(read_trial, monkeypatch):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(USER_CACHE))
        torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(TRIAL_CACHE)

    def test_every_kind_of_rewrite_is_recorded(read_trial, monkeypatch):
        joint, post_grad, pass_names = patterns.PatternMatcherPass(), patterns.PatternMatcherPass(), []
        patterns.register_replacement(lambda x: x.erf(), lambda x: x.erfc(), [torch.ones(2)], patterns.fwd_only, joint)

        cosine = patterns.CallFunction(aten.cos.default, patterns.Arg())

        @patterns.register_lowering_pattern(cosine, pass_dict=post_grad)
        def drop_cos(match, x):
            return x

        def observe(original, observer, gm, name, *args, **kwargs):
            pass_names.append(name)
            original(observer, gm, name, *args, **kwargs)

        def model(x, weights):
            results = [torch.nn.functional.linear(x, weight) for weight in weights]
            first = results[0].erf()
            return first.cos().sin(), results

        monkeypatch.setattr(GraphTransformObserver, "__init__", hooks.wrapped(GraphTransformObserver.__init__, observe))
        options = {"joint_custom_post_pass": joint.apply, "post_grad_custom_post_pass": post_grad.apply}
        options["pre_grad_fusion_options"] = {"batch_linear": {}}
        torch.compile(model, options=options)(torch.ones(2, 2), [torch.ones(2, 2) for _ in range(5)])
        steps = read_trial().steps("rewrite")
        assert {(step.subsystem, step.label.split()[0]) for step in steps if step.depth} >= {
            ("pre_grad_passes", "pass"), ("joint_graph_passes", "pattern"), ("post_grad_passes", "pattern")
        }
        assert "pattern drop_cos" in {step.label for step in steps}
        unused = [prefix for prefix in passes._REQUIRED if not any(name.startswith(prefix) for name in pass_names)]
        assert unused == [] or not IS_LATEST

    def test_a_required_pass_cannot_be_disabled(read_trial):
        graphs, module = [], torch.fx.symbolic_trace(lambda x: x)
        GraphTransformObserver(module, "respecialize_current_device").apply_graph_pass(graphs.append)
        assert graphs == [module.graph]

    def test_a_trial_reports_missing_and_triton_options(read_trial):
        reported = set(read_trial().all("graph")[0]["inapplicable_options"])
        missing = {name for name in workarounds.OPTIONAL_NAMES if name not in config.get_config_copy()}
        assert reported == missing | {"numerics", *(name for name in workarounds.OPTIONAL_NAMES if "triton." in name)}
        assert not (IS_LATEST and missing)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write("test_a.py", SUITE)
    directories = {"TORCHINDUCTOR_CACHE_DIR": "user", "GPUDEBUG_USERS_CACHE": "user", "GPUDEBUG_CACHE": "trial"}
    directories |= {"TMPDIR": "tmp", "GPUDEBUG_USERS_TMP": "tmp"}
    (project.path / "tmp").mkdir()
    environ = {name: str(project.path / directory) for name, directory in directories.items()}
    return project.run("-v", "--tb=short", "-pno:randomly", **environ)


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", SUITE))
def test_patch_has_its_effect(run, name):
    assert f"::{name} PASSED" in run.output, run.output
