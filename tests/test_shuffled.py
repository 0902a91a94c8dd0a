"""Under pytest-randomly. It would shuffle this suite too, so a conftest with its options and habits stands in."""

RANDOMLY = """
    import os, random
    def pytest_addoption(parser):
        parser.addoption("--randomly-seed", type=int, default=int.from_bytes(os.urandom(4), "big"))
        parser.addoption("--randomly-dont-reset-seed", dest="randomly_reset_seed", action="store_false")
        parser.addoption("--randomly-dont-reorganize", action="store_true")
    def pytest_report_header(config): return f"Using --randomly-seed={config.option.randomly_seed}"
    def pytest_runtest_call(item):
        if item.config.option.randomly_reset_seed:
            random.seed(item.config.option.randomly_seed)
"""
TESTS = """
    import random
    seen = []
    def test_draws(pytestconfig): assert random.random() != random.Random(pytestconfig.option.randomly_seed).random()
    def test_spoils(): seen.append(1)
    def test_victim(): assert not seen
"""


def test_other_seeds_are_really_tried_and_the_command_keeps_the_seed_and_the_order(project):
    project.write("conftest.py", RANDOMLY)
    project.write("test_a.py", TESTS)
    run = project.run("--gpudebug=auto")
    [seed] = [line.removeprefix("Using ") for line in run.output.splitlines() if line.startswith("Using ")]
    assert (run["test_draws"]["cause"], run["test_draws"]["culprit"]["subsystem"]) == ("flaky", "seed")
    assert run["test_draws"]["rerun"].endswith(f"::test_draws {seed} --gpudebug=bisect")
    assert run["test_victim"]["rerun"].endswith(f"::test_victim {seed} --randomly-dont-reorganize --gpudebug=bisect")


def test_the_seed_of_the_mode_deterministic_holds(project):
    project.write("conftest.py", RANDOMLY)
    project.write("test_a.py", "import random\ndef test_a(): assert random.random() == random.Random(0).random()")
    assert project.run("--gpudebug=deterministic").outcomes == {"passed": 1}
