"""pytest's log capture receives the empty records of torch's structured trace, and the plugin removes them."""

import pytest

SUITE = """
    import logging, logging.config, pytest

    @pytest.fixture
    def compile_once():
        # It disables the loggers that exist, which must not include torch's before its import.
        logging.config.dictConfig({"version": 1})
        import torch
        return lambda: torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    def test_fails(compile_once, caplog):
        compile_once()
        logging.getLogger("project").warning("caplog has records: %s", bool(caplog.records))
        assert 0
"""


def test_the_records_are_captured_when_the_plugin_is_off(project):
    project.write("test_a.py", SUITE)
    output = project.run().output
    if "caplog has records: False" in output:
        pytest.skip("this pytest does not capture non-propagating loggers")
    assert "DEBUG    torch.__trace" in output


@pytest.mark.parametrize("args", [["--gpudebug=distributed", "-n1"], ["--gpudebug=isolate"]], ids=["xdist", "isolate"])
def test_a_mode_removes_the_records_and_keeps_the_users_trace(project, args):
    project.write("test_a.py", SUITE)
    run = project.run(*args, TORCH_TRACE=str(project.path / "trace"))
    assert (run.outcomes, "torch.__trace" in run.output) == ({"failed": 1}, False)
    run.lines.fnmatch_lines(["*Captured log call*", "WARNING*caplog has records*"])
    assert any("dynamo_output_graph" in path.read_text() for path in (project.path / "trace").iterdir())
