"""Lets the Python of `--gpudebug-python` import this plugin, and the packages that its own environment lacks.

It runs by path, before the plugin is importable, and in any Python 3.
"""

from __future__ import annotations

import glob
import importlib.util
import os
import site
import sys


def set_import_path(project_directory: list[str], borrowed_directories: list[str]) -> None:
    """Order `sys.path` as the project, this environment's own entries, then `borrowed_directories`."""
    if sys.version_info < (3, 12):  # noqa: UP036
        sys.exit(f"pytest-gpudebug needs Python 3.12 or later, and {sys.executable} is {sys.version.split()[0]}")
    # By location: this environment may have another release of the plugin, and shadows none of its own packages.
    package_file = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    spec = importlib.util.spec_from_file_location("pytest_gpudebug", package_file)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    sys.path[:] = dict.fromkeys([*project_directory, *filter(None, sys.path), *borrowed_directories])
    for directory in borrowed_directories:
        # setuptools makes an editable project importable through a finder, and not through `sys.path`.
        for name in glob.glob("__editable__*.pth", root_dir=directory):
            site.addpackage(directory, name, None)
