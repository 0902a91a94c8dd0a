import importlib.metadata
import os
import signal
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

# Started last, these would keep one worker busy for minutes after the other has finished.
_SLOWEST = ("test_known_bugs.py", "test_compiler_faults.py", "test_docc.py", "test_conditions.py", "test_docs.py")
_SLOWEST += ("test_sandboxes.py",)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _SLOWEST)


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, which the runs that we interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A project's file may be rewritten within the second that its bytecode tells apart.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    # A GPU machine may have no network to install from, so the tests also run from a bare checkout.
    if not importlib.metadata.entry_points(group="pytest11", name="gpudebug"):
        os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        os.environ["PYTEST_PLUGINS"] = "pytest_gpudebug.plugin"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
