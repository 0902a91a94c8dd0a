"""Trials change none of the user's files and reach none of their services, and are diagnosed all the same."""

import contextlib
import os
import signal
import socket
import sqlite3
import threading

import pytest

DAMAGING_SUITE = {
    "test_effects.py": """
        import http.server, sqlite3, threading, urllib.request

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                with open("requests.log", "a") as file:
                    file.write("POST\\n")
                self.send_response(200)
                self.end_headers()

        def test_side_effects():
            with open("results.csv", "a") as file:
                file.write("accuracy,0.5\\n")
            with sqlite3.connect("results.db") as database:
                database.execute("create table if not exists runs(accuracy)")
                database.execute("insert into runs values (0.5)")
            server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
            threading.Thread(target=server.handle_request).start()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"http://127.0.0.1:{server.server_port}", b"x")
            assert 0.5 > 0.9
    """,
    "test_children.py": """
        import pathlib, subprocess, sys, pytest

        @pytest.fixture
        def empty_data_directory():
            subprocess.run("mv data data.bak && mkdir data", shell=True, check=True)
            yield
            subprocess.run("rm -rf data && mv data.bak data", shell=True, check=True)

        def test_swap(empty_data_directory):
            assert 1 == 2

        def test_rotation():
            subprocess.run([sys.executable, "-S", "train.py"], check=True)
            assert 3 == 4

        def test_commit():
            commit = "git -c user.name=a -c user.email=a@example.invalid commit -qm a --allow-empty"
            subprocess.run(f"git init -q && git add train.py && {commit}", shell=True, check=True)
            assert 7 == 8

        def test_backup():
            subprocess.run(["cp", "settings.yaml", "settings.yaml.bak"], check=True)
            pathlib.Path("settings.yaml").write_text("test settings")
            assert 5 == 6
    """,
    "train.py": """
        from pathlib import Path
        paths = sorted(Path("checkpoints").iterdir())
        Path(f"checkpoints/{int(paths[-1].stem) + 1:03}.pt").write_text("test checkpoint")
        for path in paths[:-4]:
            path.unlink()
    """,
    "test_fixed_path.py": """
        import time
        from pathlib import Path

        SETTINGS = {"epoch_count": 3}

        def test_long_training():
            SETTINGS["epoch_count"] = 5

        def test_logs_each_epoch():
            path = Path("train.log")
            path.write_text("")
            for epoch in range(SETTINGS["epoch_count"]):
                time.sleep(0.01)
                with path.open("a") as file:
                    file.write(f"epoch {epoch}\\n")
            assert len(path.read_text().splitlines()) == 3
    """,
    "conftest.py": """
        def pytest_addoption(parser):
            parser.addoption("--max-tokens", type=int, default=16)
            parser.addoption("--db-pass")
    """,
    "library.py": """
        def add_one(value):
            return value + 1
    """,
    "test_reports.py": """
        import ctypes, os, library

        def test_before_the_crash():
            assert library.add_one(1) == 2

        def test_crash():
            ctypes.string_at(0)

        def test_option(pytestconfig):
            print(os.environ["HF_TOKEN"], pytestconfig.option.db_pass)
            assert pytestconfig.option.max_tokens <= 2048, os.environ["HF_TOKEN"]
    """,
}
WRITING_SUITE = {
    "test_writers.py": """
        import multiprocessing, os, shutil, tempfile
        from pathlib import Path

        HERE = Path(__file__).resolve().parent
        LOG = open(HERE / "import.log", "a", buffering=1)
        IMPORT_DIRECTORY = Path(tempfile.mkdtemp())
        (IMPORT_DIRECTORY / "state").write_text("imported")

        def test_writers(tmp_path, cache):
            is_trial = "GPUDEBUG_CACHE" in os.environ
            print("line", file=LOG)
            # Each trial sees one line of the first run and its own, and none of an earlier trial.
            assert (HERE / "import.log").read_text() == "line\\n" * (1 + is_trial)
            assert (IMPORT_DIRECTORY / "state").read_text() == "imported"
            (IMPORT_DIRECTORY / "state").write_text("changed")
            cache.set("writers/value", 1)
            for directory in (Path.home() / ".cache/library", Path(os.environ["DATA_DIRECTORY"]), HERE / "output"):
                directory.mkdir(parents=True, exist_ok=True)
                (directory / "counter").open("a").write("x")
                assert (directory / "counter").read_text() == "x" * (1 + is_trial)
            workspace = Path(tempfile.gettempdir(), "workspace")
            assert workspace.exists() == is_trial
            shutil.rmtree(workspace, ignore_errors=True)
            workspace.mkdir()
            (tmp_path / "staged").write_text("staged")
            os.replace(tmp_path / "staged", HERE / "output/replaced")
            os.rename("tree", "moved")
            os.rename("moved", "tree")
            with open("large.bin", "r+b") as file:
                assert file.read(1) == bytes([is_trial])
                file.write(b"trial" * is_trial)
                file.seek(0)
                file.write(bytes([1 + is_trial]))
            multiprocessing.get_context("fork").Lock()
            raise ValueError(f"{HERE} is wrong")  # raise
    """,
    "test_links.py": """
        import os, library

        def test_beside_a_linked_module():
            library.write_cache()
            assert 1 == 2

        def test_outside_through_a_relative_path():
            open(f"../{os.path.basename(os.getcwd())}-sibling/file", "a").write("x")
            assert 3 == 4
    """,
    "src/library.py": """
        from pathlib import Path
        def write_cache(): Path(__file__).with_name("cache").open("a").write("x")
    """,
    "test_database.py": """
        import sqlite3
        DATABASE = sqlite3.connect("module.db")
        DATABASE.execute("create table if not exists runs(accuracy)")

        def test_connection_of_the_module():
            with DATABASE:
                DATABASE.execute("insert into runs values (0.5)")
            assert 1 == 2
    """,
    "test_outside.py": """
        import os, socket, subprocess
        from pathlib import Path

        def send(family, address):
            with socket.socket(family) as connection:
                connection.connect(address)

        def test_tcp():
            send(socket.AF_INET, ("127.0.0.1", PORT))
            assert 1 == 2

        def test_unix():
            send(socket.AF_UNIX, SOCKET_PATH)
            assert 3 == 4

        def test_fallback():
            try:
                send(socket.AF_INET, ("127.0.0.1", PORT))
            except OSError:
                return
            raise KeyError("wrong answer")

        def test_telemetry():
            try:
                send(socket.AF_INET, ("127.0.0.1", PORT))
            except OSError:
                pass
            raise IndexError(7)

        def test_absolute_path():
            Path(OUTSIDE, "results").open("a").write("x")
            assert 5 == 6

        def test_child_exit_status():
            status = subprocess.run(["sh", "-c", f"chmod 600 {OUTSIDE}/mode && exit 1"]).returncode
            assert status == 0
    """,
}


@pytest.fixture
def project(project):
    return project.disable_other_plugins()


@contextlib.contextmanager
def count_connections(family, address):
    """Yield the bound address, and a list with an entry for each accepted connection."""
    accepted = []

    def accept_connections():
        with contextlib.suppress(OSError):
            while True:
                accepted.append(server.accept()[0].close())

    with socket.create_server(address, family=family) as server:
        thread = threading.Thread(target=accept_connections)
        thread.start()
        yield server.getsockname(), accepted
        server.shutdown(socket.SHUT_RDWR)
        thread.join()


@pytest.fixture(scope="module")
def damaging(new_project, sandbox, workers):
    project = new_project()
    files = {"data/labels.csv": "user data", "settings.yaml": "user settings"}
    for name, text in {**DAMAGING_SUITE, **files, **{f"checkpoints/00{n}.pt": "user" for n in range(1, 6)}}.items():
        project.write(name, text)
    options = ("--max-tokens=4096", "--db-pass=FAKEoptionPASS", "--cov=library", f"--gpudebug-sandbox={sandbox}")
    run = project.run("--gpudebug=auto", *options, *workers, HF_TOKEN="hf_FAKEenvTOKEN1234567890")
    run.project, run.sandbox = project, sandbox
    return run


@pytest.fixture(scope="module")
def diagnosed(new_project, tmp_path_factory, sandbox):
    project, base = new_project().disable_other_plugins(), tmp_path_factory.mktemp("outside")
    for name in ("home", "tmp", "data", "fixed"):
        (base / name).mkdir()
    (base / "fixed/mode").touch(0o644)
    for name, text in {**WRITING_SUITE, "tree/a/b": "leaf"}.items():
        project.write(name, text)
    with (project.path / "large.bin").open("wb") as file:
        file.truncate(2**25 + 1)
    (base / "link").symlink_to(project.path)
    project.path.with_name(f"{project.path.name}-sibling").mkdir()
    project.write("read-only/file", "")
    (project.path / "read-only").chmod(0o555)
    with (
        count_connections(socket.AF_INET, ("127.0.0.1", 0)) as ((_, port), tcp_connections),
        count_connections(socket.AF_UNIX, str(base / "s")) as (socket_path, unix_connections),
    ):
        constants = f"PORT, SOCKET_PATH, OUTSIDE = {port}, {socket_path!r}, {str(base / 'fixed')!r}\n"
        project.write("test_outside.py", constants + project.read("test_outside.py"))
        environ = {"HOME": base / "home", "TMPDIR": base / "tmp", "DATA_DIRECTORY": base / "data"}
        environ["PYTHONPATH"] = os.pathsep.join([f"{base}/link/src", project.environ.get("PYTHONPATH", "")])
        run = project.run("--gpudebug=auto", f"--gpudebug-sandbox={sandbox}", **environ)
    run.project, run.base, run.port, run.sandbox = project, base, port, sandbox
    run.connection_counts = len(tcp_connections), len(unix_connections)
    return run


def test_side_effects_happen_once(damaging):
    project = damaging.project
    assert (project.read("results.csv"), project.read("requests.log")) == ("accuracy,0.5\n", "POST\n")
    with contextlib.closing(sqlite3.connect(project.path / "results.db")) as database:
        assert database.execute("select count(*) from runs").fetchone() == (1,)
    assert damaging["test_side_effects"]["cause"] == "not_compiler"


def test_child_processes_destroy_no_data(damaging):
    project = damaging.project
    assert (project.read("data/labels.csv"), project.read("settings.yaml.bak")) == ("user data", "user settings")
    assert sorted(os.listdir(project.path / "checkpoints")) == [f"00{n}.pt" for n in range(2, 7)]
    assert project.read(".git/logs/HEAD").count("\n") == 1


def test_child_processes_are_diagnosed_unless_nothing_confines_them(damaging):
    entries = [damaging[name] for name in ("test_swap", "test_rotation", "test_backup", "test_commit")]
    if damaging.sandbox == "copy":
        assert [entry["cause"] for entry in entries] == ["inconclusive"] * 4
        assert all("--gpudebug-allow=native" in entry["summary"] for entry in entries)
    else:
        assert [entry["cause"] for entry in entries] == ["not_compiler"] * 4


def test_trials_do_not_collide_on_a_path(damaging):
    entry = damaging["test_logs_each_epoch"]
    assert (entry["cause"], entry["culprit"]["test"]) == ("order", "test_fixed_path.py::test_long_training")


def test_a_crash_keeps_the_coverage_and_the_report_has_options_but_no_secret(damaging):
    damaging.lines.fnmatch_lines(["library.py * 100%"])
    assert damaging["test_crash"]["cause"] == damaging["test_option"]["cause"] == "not_compiler"
    assert "--max-tokens=4096" in damaging["test_option"]["rerun"]
    assert damaging.evidence("test_option", "trial-01.txt").exists()
    assert [path for path in damaging.folder.rglob("*") if path.is_file() and b"FAKE" in path.read_bytes()] == []


def test_ordinary_writers_work_and_each_trial_sees_the_files_of_the_first_run(diagnosed):
    entry, project = diagnosed["test_writers"], diagnosed.project
    location = entry["culprit"]["file"], entry["culprit"]["line"]
    assert (entry["cause"], *location) == ("not_compiler", "test_writers.py", project.line("test_writers.py", "raise"))
    assert f"ValueError: {project.path} is wrong" in entry["notes"]
    counters = (diagnosed.base / "home/.cache/library", diagnosed.base / "data", project.path / "output")
    assert [(directory / "counter").read_text() for directory in counters] == ["x"] * 3
    with (project.path / "large.bin").open("rb") as file:
        assert (project.read("import.log"), file.read(2)) == ("line\n", b"\1\0")


def test_links_relative_paths_and_open_databases_are_private_too(diagnosed):
    names = ("beside_a_linked_module", "outside_through_a_relative_path", "connection_of_the_module")
    assert [diagnosed[f"test_{name}"]["cause"] for name in names] == ["not_compiler"] * 3
    project = diagnosed.project
    assert project.read("src/cache") == project.read(f"../{project.path.name}-sibling/file") == "x"


def test_trials_reach_no_service_and_the_diagnosis_names_the_address(diagnosed):
    assert diagnosed.connection_counts == (3, 1)
    tcp_address = f"127.0.0.1:{diagnosed.port}"
    for name, address in (("tcp", tcp_address), ("fallback", tcp_address), ("unix", f"{diagnosed.base}/s")):
        entry = diagnosed[f"test_{name}"]
        assert entry["cause"] == "inconclusive"
        assert f"denied a connection to {address} (--gpudebug-allow=network" in entry["summary"]


def test_a_denial_that_does_not_change_the_failure_is_only_a_note(diagnosed):
    entry = diagnosed["test_telemetry"]
    assert (entry["cause"], any("denied a connection" in note for note in entry["notes"])) == ("not_compiler", True)


def test_a_fixed_path_outside_is_private_or_named_as_denied(diagnosed):
    directory, entry = diagnosed.base / "fixed", diagnosed["test_absolute_path"]
    assert (directory / "results").read_text() == "x"
    child_entry = diagnosed["test_child_exit_status"]
    if diagnosed.sandbox == "namespaces":
        assert entry["cause"] == child_entry["cause"] == "not_compiler"
    else:
        assert entry["cause"] == child_entry["cause"] == "inconclusive"
        assert f"a write to {directory}/results (--gpudebug-writable={directory} " in entry["summary"]


def test_the_report_names_the_sandbox_and_nothing_is_left_behind(diagnosed):
    assert diagnosed.record["run"]["sandbox"] == diagnosed.sandbox
    assert not list((diagnosed.base / "tmp").glob("gpudebug-*"))
    assert diagnosed.project.survivors() == []
    assert f"{os.sep}copy{diagnosed.project.path}" not in str(diagnosed.record)


def test_settings_allow_a_path_the_network_and_child_processes(project, tmp_path, sandbox):
    with count_connections(socket.AF_INET, ("127.0.0.1", 0)) as (address, connections):
        project.write(
            "test_a.py",
            f"""
            import os, socket
            def test_a():
                socket.create_connection({address}).close()
                os.system("echo line >> {tmp_path}/log; echo line >> shared/log; echo line >> private")
                assert 1 == 2
            """,
        )
        project.write("shared/log", "")
        ini = f"gpudebug_sandbox = {sandbox.upper()} \ngpudebug_allow = Network, native\ngpudebug_writable = shared/"
        project.write("pytest.ini", f"[pytest]\n{ini}\n")
        run = project.run("--gpudebug=auto", f"--gpudebug-writable={tmp_path}")
    assert (run["test_a"]["cause"], project.read("private")) == ("not_compiler", "line\n")
    assert len(connections) == project.read("shared/log").count("\n") == (tmp_path / "log").read_text().count("\n") > 1


def test_an_edit_during_the_diagnosis_stays_and_so_does_the_output_after_sigkill(project, tmp_path, sandbox, workers):
    project.write("config.yaml", "learning_rate: 0.1")
    project.write(
        "test_a.py",
        """
        import shutil, time
        from pathlib import Path
        def test_a():
            is_trial = Path("output").exists()
            Path("config.yaml").write_text(Path("config.yaml").read_text())
            shutil.rmtree("output", ignore_errors=True)
            Path("output").mkdir()
            if is_trial:
                marker = open("trial-started", "w")
                time.sleep(60)
            Path("output/result.txt").write_text("result of the first run")
            assert 1 == 2
        """,
    )
    project.environ["TMPDIR"] = str(tmp_path)
    with project.start("--gpudebug=auto", f"--gpudebug-sandbox={sandbox}", *workers) as process:
        project.wait_for_open_file("trial-started")
        project.write("config.yaml", "edited by the user")
        # An interrupt lets the run clean up, which must not undo the edit.
        process.send_signal(signal.SIGINT if workers else signal.SIGKILL)
        process.communicate(timeout=60)
    assert (project.survivors(), list(tmp_path.glob("gpudebug-*"))) == ([], [])
    assert (project.read("config.yaml"), project.read("output/result.txt")) == (
        "edited by the user",
        "result of the first run",
    )


def test_a_marker_repeats_no_side_effect_of_earlier_tests(project, sandbox, workers):
    project.write(
        "test_a.py",
        """
        import pytest
        STATE = {}
        def test_uploads(): open("uploads.log", "a").write("upload")
        @pytest.mark.gpudebug("off")
        def test_exempt(): open("uploads.log", "a").write("exempt")
        def test_sets_state(): STATE["is_set"] = True
        @pytest.mark.compile_bisect
        def test_marked(): assert not STATE
        """,
    )
    run = project.run(f"--gpudebug-sandbox={sandbox}", *workers)
    assert (run["test_marked"]["cause"], project.read("uploads.log")) == ("order", "uploadexempt")
