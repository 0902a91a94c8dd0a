"""`--gpudebug-python` with the plugin installed from a wheel, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def find_other_python():
    """Return a supported interpreter on PATH whose minor version is not this one's."""
    for minor in (15, 14, 13, 12):
        python = shutil.which(f"python3.{minor}")
        # A version manager's shim may exist and still fail.
        if python and minor != sys.version_info.minor and subprocess.run([python, "-V"]).returncode == 0:
            return python
    pytest.skip("needs a second Python version on PATH")


def create_environment(python, directory):
    """Create an empty virtual environment, and return its site-packages."""
    subprocess.run([python, "-m", "venv", "--without-pip", directory], check=True)
    [site_packages] = directory.glob("lib/*/site-packages")
    return site_packages


@pytest.fixture(scope="module")
def installed_python(tmp_path_factory):
    """A Python that has the wheel, a project installed as editable, and a plugin that only it can import."""
    pytest.importorskip("hatchling")
    directory = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    site_packages = create_environment(sys.executable, directory / "venv")
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(site_packages)
    (directory / "library.py").write_text("import sys\nPREFIX = sys.prefix")
    files = {
        "dependencies.pth": sysconfig.get_path("purelib"),
        "__editable__.library.pth": "import library_finder",
        "library_finder.py": (
            "import importlib.util, sys, types\n"
            f"spec = importlib.util.spec_from_file_location('library', {str(directory / 'library.py')!r})\n"
            "sys.meta_path.append(types.SimpleNamespace(find_spec=lambda name, *_: {'library': spec}.get(name)))"
        ),
        "native_plugin.py": "import sys\nif sys.prefix.endswith('other'): raise ImportError('wrong ABI')",
        "native_plugin-1.dist-info/METADATA": "Name: native_plugin\nVersion: 1",
        "native_plugin-1.dist-info/entry_points.txt": "[pytest11]\nnative_plugin = native_plugin",
    }
    for name, text in files.items():
        (site_packages / name).parent.mkdir(exist_ok=True)
        (site_packages / name).write_text(text + "\n")
    return directory / "venv/bin/python"


@pytest.mark.parametrize("find_python", [lambda: sys.executable, find_other_python], ids=["same", "other version"])
def test_the_other_environment_borrows_the_installed_plugin(project, installed_python, find_python):
    create_environment(find_python(), project.path / "other")
    project.write(
        "test_a.py",
        """
        import library, pytest_gpudebug
        assert "site-packages" in pytest_gpudebug.__file__
        def test_a(): assert library.PREFIX.endswith("other")
        """,
    )
    run = project.shell([installed_python, "-m", "pytest", "test_a.py", "--gpudebug", "--gpudebug-python=other"])
    comparison = run["test_a"]["facts"]["elsewhere"]
    assert comparison["outcome"] == "pass", comparison["summary"]
    assert (comparison["here"]["Python"] != comparison["there"]["Python"]) == (find_python is find_other_python)


def test_an_import_error_in_the_other_environment_is_shown(project, installed_python):
    create_environment(sys.executable, project.path / "other")
    project.write("test_a.py", "import native_plugin\ndef test_a(): assert 0")
    run = project.shell([installed_python, "-m", "pytest", "test_a.py", "--gpudebug", "--gpudebug-python=other"])
    assert run["test_a"]["facts"]["elsewhere"]["summary"].endswith("collection failed: ImportError: wrong ABI")
