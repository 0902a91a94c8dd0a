import contextlib
import ctypes
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

# The failures that these tests provoke must not reach the summary of the CI job that runs them.
OF_THIS_RUN = ("PYTEST_XDIST", "GITHUB_", "CI_PROJECT_DIR", "WORKSPACE")
# tox sets these, and they move pytest's cache and fix the order of sets.
OF_THIS_RUN += ("TOX_ENV_DIR", "PYTHONHASHSEED")
# What a test finds must not depend on how busy the machine is.
INI = "[pytest]\ngpudebug_budget = 1500\n"
# These take half of pytest's start, which the suite pays thousands of times.
SLOW_PLUGINS = ("asyncio", "anyio", "html", "html_fixtures", "metadata", "hypothesispytest")


class Run:
    """One finished pytest process and the report that it left."""

    def __init__(self, done, folder):
        self.status, self.folder = done.returncode, folder
        self.output = done.stdout + done.stderr
        self.lines = pytest.LineMatcher(self.output.splitlines())
        self.record = json.loads((folder / "report.json").read_text()) if (folder / "report.json").is_file() else None

    @property
    def outcomes(self):
        counts = pytest.RunResult.parse_summary_nouns(self.output.splitlines())
        return {noun: count for noun, count in counts.items() if noun != "warnings"}

    def __getitem__(self, name):
        found = [entry for entry in self.record["tests"] if entry["nodeid"].endswith(f"::{name}")]
        assert len(found) == 1, self.output
        return found[0]

    def evidence(self, name, file):
        return self.folder / self[name]["evidence"] / file

    @property
    def failed(self):
        return {entry["nodeid"].partition("::")[2] for entry in self.record["tests"] if entry["symptom"]}


class Project:
    """A user's project. Unlike pytester's, it can outlive one test, so that a slow run is made once."""

    def __init__(self, path, cache):
        self.path = path
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith(OF_THIS_RUN)}
        self.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), COLUMNS="200", TEST_PROJECT=uuid.uuid4().hex)
        self.write("pytest.ini", f"{INI}addopts = {' '.join(f'-pno:{name}' for name in SLOW_PLUGINS)}\n")

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")

    def read(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    def line(self, name, marker):
        """The number of the one line that carries the comment `# marker`."""
        [number] = [n for n, text in enumerate(self.read(name).splitlines(), 1) if text.endswith(f"# {marker}")]
        return number

    def enable_all_plugins(self):
        self.write("pytest.ini", INI)
        return self

    def disable_other_plugins(self):
        """For many trials that each start pytest."""
        plugins = ["xdist.plugin", "pytest_gpudebug.plugin"]
        self.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS=",".join(plugins))
        return self

    def run(self, *args, report="gpudebug-report", **environ):
        return self.shell([sys.executable, "-m", "pytest", *args], report, **environ)

    def shell(self, command, report="gpudebug-report", **environ):
        environ = {
            **self.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            **environ,
        }
        done = subprocess.run(
            command,
            shell=isinstance(command, str),
            cwd=self.path,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=1800,
        )
        print(done.stdout[-20000:], done.stderr[-5000:])
        return Run(done, self.path / report)

    def start(self, *args):
        command = [sys.executable, "-m", "pytest", *args]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.path, env=self.environ, text=True, start_new_session=True, **pipes)

    def wait_for(self, name):
        deadline = time.monotonic() + 120
        while not (self.path / name).exists():
            assert time.monotonic() < deadline, f"{name} never appeared"
            time.sleep(0.05)

    def wait_for_open_file(self, name):
        """A sandbox hides the files that a trial creates, but not its descriptors."""
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error, OSError):
                    if process.environ().get("TEST_PROJECT") == self.environ["TEST_PROJECT"]:
                        links = Path(f"/proc/{process.pid}/fd").iterdir()
                        if any(link.readlink().name == name for link in links):
                            return
            time.sleep(0.05)
        pytest.fail(f"no process opened {name}")

    def survivors(self):
        """Processes that any run of this project started and that are still alive after a moment."""
        deadline = time.monotonic() + 5
        while True:
            processes = psutil.process_iter(["environ", "cmdline"])
            ours = [
                p for p in processes if (p.info["environ"] or {}).get("TEST_PROJECT") == self.environ["TEST_PROJECT"]
            ]
            if not ours or time.monotonic() > deadline:
                return [p.info["cmdline"] for p in ours]
            time.sleep(0.1)


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    # One cache for all workers: probing the CPU anew would add many seconds to each run.
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "inductor-cache"
    return lambda: Project(tmp_path_factory.mktemp("project"), cache)


@pytest.fixture(scope="session")
def run_suite(new_project):
    """For a module's fixture: a new project with one test file, and a run of it."""

    def run(source, *args):
        project = new_project()
        project.write("test_a.py", source)
        return project, project.run(*args)

    return run


@pytest.fixture(scope="module", params=[[], ["-n1"]], ids=["serial", "xdist"])
def workers(request):
    """One worker, so that the tests keep their order and share a process."""
    return request.param


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture(scope="module", params=["namespaces", "landlock", "copy"])
def sandbox(request):
    """Skips a kind that the kernel does not offer, and not one that the plugin fails to set up."""
    if request.param == "namespaces" and subprocess.run(["unshare", "-Urmn", "true"], check=False).returncode:
        pytest.skip("user namespaces are denied")
    if request.param == "landlock" and ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), 1) < 0:
        pytest.skip("the kernel has no Landlock")
    return request.param
