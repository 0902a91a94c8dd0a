"""Failures that an earlier test causes, and failures that come by chance."""

import pytest

SUITE = """
    import os, pytest, torch, torch._inductor.config, torch._dynamo.config
    cache = {}
    double = torch.compile(lambda x, n: x * len(n), backend="eager", fullgraph=True)

    def test_leaves_dtype(): torch.set_default_dtype(torch.float64)
    def test_innocent():
        torch.backends.cudnn.benchmark = True
        torch.set_default_dtype(torch.get_default_dtype())
    def test_dtype(): assert torch.ones(1).element_size() == 4

    def test_leaves_tf32(): torch.backends.cuda.matmul.fp32_precision = "tf32"
    def test_tf32(): assert not torch.backends.cuda.matmul.allow_tf32

    def test_leaves_config(): torch._inductor.config.post_grad_fusion_options["batch_aten_sub"] = {}
    def test_config(): assert not torch._inductor.config.post_grad_fusion_options

    def test_leaves_variable():
        os.environ["SERVICE_TOKEN"] = "hunter" + "2"
        torch._dynamo.config.recompile_limit = 3
    def test_variable():
        if "SERVICE_TOKEN" in os.environ: raise KeyError

    def test_leaves_half(): cache["a"] = 1
    def test_leaves_determinism(): torch.use_deterministic_algorithms(True)
    def test_leaves_other_half(): cache["b"] = 1
    def test_determinism(): torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    def test_two(): assert len(cache) < 2

    THREADS = torch.get_num_threads()
    def test_leaves_threads(): torch.set_num_threads(THREADS + 1)
    def test_threads(): assert torch.get_num_threads() == THREADS

    def test_leaves_device(): torch.set_default_device("meta")
    def test_device(): torch.ones(1).item()
"""


@pytest.fixture(scope="module")
def polluted(run_suite):
    return run_suite(SUITE, "--gpudebug=auto")[1]


@pytest.mark.parametrize(
    ("victim", "subsystem", "words"),
    [
        ("dtype", "default_dtype", "the default dtype set to torch.float64"),
        ("tf32", "tf32", "cuda.matmul=tf32"),
        ("config", "inductor_config", "torch._inductor.config.post_grad_fusion_options changed"),
        ("variable", "environment", "$SERVICE_TOKEN changed"),
        ("determinism", "determinism", "deterministic algorithms set to True"),
        ("threads", "threads", "the thread count set to"),
        ("device", "default_device", "the default device set to meta"),
    ],
)
def test_the_earlier_test_and_its_state_are_named(polluted, victim, subsystem, words):
    entry = polluted[f"test_{victim}"]
    found = entry["cause"], entry["culprit"]["test"], entry["culprit"]["subsystem"]
    assert found == ("order", f"test_a.py::test_leaves_{victim}", subsystem)
    assert entry["summary"].count("leaves ") == 1
    assert words in entry["summary"]


def test_two_tests_that_are_both_needed_are_both_named(polluted):
    tests = polluted["test_two"]["facts"]["order"]["tests"]
    assert tests == ["test_a.py::test_leaves_half", "test_a.py::test_leaves_other_half"]
    assert polluted["test_two"]["culprit"]["subsystem"] is None


def test_a_variables_value_is_not_saved(polluted):
    assert [file for file in polluted.folder.rglob("*.*") if b"hunter2" in file.read_bytes()] == []


def test_a_used_up_recompile_limit_is_named(run_suite):
    source = """
        import pytest, torch
        scale = torch.compile(lambda x, word: x * len(word), backend="eager", fullgraph=True)
        @pytest.mark.parametrize("word", "abcdefgh")
        def test_word(word): scale(torch.ones(1), word)
        def test_other(): torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        def test_victim(): scale(torch.ones(1), "z")
    """
    entry = run_suite(source, "--gpudebug=auto")[1]["test_victim"]
    assert (entry["culprit"]["subsystem"], entry["culprit"]["test"]) == ("recompile_limit", "test_a.py::test_word[h]")
    assert len(entry["facts"]["order"]["tests"]) == 8


def test_a_global_is_traced_among_many_files_and_the_command_shows_it(project, workers):
    project.write("lib.py", "flags = set()")
    for number in range(8):
        tests = f"@pytest.mark.parametrize('n', range(25))\ndef test_n(n): lib.flags.add(({number}, n))"
        project.write(f"test_{number}.py", f"import lib, pytest\n{tests}\n" + "lib.flags.add('import')" * (number == 5))
    project.write(
        "test_z.py",
        """
        import lib, os
        def test_global(): assert (2, 17) not in lib.flags
        def test_import(): assert "import" not in lib.flags
        def test_crash():
            if (6, 3) in lib.flags: os.abort()
        """,
    )
    run = project.run("--gpudebug=auto", *workers)
    found = [run[f"test_{name}"]["culprit"]["test"] for name in ("global", "import", "crash")]
    assert found == ["test_2.py::test_n[17]", "test_5.py", "test_6.py::test_n[3]"]
    assert project.shell(run["test_global"]["rerun"]).outcomes == {"passed": 1, "failed": 1}


def test_no_earlier_test_is_blamed_for_chance_and_an_exempt_one_is_not_run_again(run_suite):
    source = """
        import os, pytest
        state = []
        def test_innocent(): pass
        @pytest.mark.gpudebug("off")
        def test_once():
            open("once", "a").write("x")
            state.append(1)
        def test_victim(): assert not state
        def test_first_time_only(): assert os.path.exists("seen") or open("seen", "w").close()
    """
    project, run = run_suite(source, "--gpudebug=auto", "--gpudebug-writable=once")
    assert [entry["cause"] for entry in run.record["tests"]] == ["inconclusive"] * 2
    assert project.read("once") == "x"


def test_a_failure_that_forked_trials_never_meet_is_traced_to_the_hash_seed(run_suite):
    source = """
        import os
        def test_a():
            # The run fails, and so do new interpreters with an odd seed. Those that forks come from have none.
            seed = int(os.environ.get("PYTHONHASHSEED", os.path.exists("ran") - 1))
            open("ran", "w").close()
            assert seed % 2 == 0
    """
    entry = run_suite(source, "--gpudebug=auto")[1]["test_a"]
    assert (entry["cause"], entry["culprit"]["subsystem"], entry["workaround"]) == (
        "flaky",
        "hash_seed",
        "PYTHONHASHSEED=2",
    )


def test_a_flaky_test_is_told_what_settles_it(run_suite):
    source = """
        import os, torch
        def turn(name):
            with open(name, "a") as file: file.write("x")
            return os.path.getsize(name) % 2
        torch.manual_seed(1)
        def test_seed(): assert torch.rand(()) < 0.5
        def test_atomics(): assert torch.are_deterministic_algorithms_enabled() or not turn("atomics")
        def test_race(): assert not turn("race")
    """
    run = run_suite(source, "--gpudebug=auto", "--gpudebug-writable=atomics", "--gpudebug-writable=race")[1]
    facts = [run[f"test_{name}"]["facts"]["flaky"] for name in ("seed", "atomics", "race")]
    assert [each["settled_by"] for each in facts] == ["seed", "determinism", None]
    assert all(0 < each["failures"] < each["runs"] for each in facts)
