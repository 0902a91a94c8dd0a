"""Whatever a failing test does to files, the tree after a diagnosis equals the tree after plain pytest."""

import contextlib
import os
import random
import signal
import stat
import textwrap
from pathlib import Path

import pytest

from pytest_gpudebug.execution.sandboxes.policy import COPY_LOG_NAME, Access, AccessPolicy, read_path_log
from pytest_gpudebug.execution.sandboxes.private_copy import PrivateCopy
from pytest_gpudebug.execution.sandboxes.spec import SandboxKind, SandboxSpec

OPERATIONS = {
    "write": "open(a, 'w').write('written')",
    "append": "open(a, 'a').write('appended')",
    "update": "open(a, 'r+').write('u' * (1 + os.path.getsize(a)))",
    "truncate": "os.truncate(a, os.path.getsize(a) // 2)",
    "rename": "os.rename(a, b)",
    "delete": "os.unlink(a)",
    "delete_tree": "shutil.rmtree(os.path.dirname(a) + '/sub')",
    "move_tree": "os.rename(os.path.dirname(a) + '/sub', b + '.moved')",
    "make_directory": "os.makedirs(a + '.d' + str(len(os.listdir(os.path.dirname(a)))))",
    "symlink": "os.symlink(os.path.abspath(a), b + '.link'); open(b + '.link', 'a').write('through')",
    "hard_link": "os.link(a, b + '.hard'); open(b + '.hard', 'a').write('through')",
    "chmod": "os.chmod(a, os.stat(a).st_mode ^ 0o011)",
    "fchmod": "file = open(a); os.fchmod(file.fileno(), os.stat(a).st_mode ^ 0o044)",
    "relative_open": "os.write(os.open('a', os.O_WRONLY | os.O_APPEND, dir_fd=os.open(os.path.dirname(a), 0)), b'at')",
    "mmap": "file = open(a, 'r+b'); view = mmap.mmap(file.fileno(), 0); view[0] = (view[0] + 1) % 128",
    "shell": "subprocess.run(f'echo shell >> {a}; chmod g+w {b}; mv {b} {b}.old', shell=True)",
    "torch_save": "torch.save(torch.ones(9), a); torch.from_file(b, True, 1, dtype=torch.uint8).add_(1)",
}
FILES = ("a", "b", "sub/c", "sub/d")
# With these a trial that escaped would leave another result than the first run did.
TEMPLATE = """
import contextlib, mmap, os, shutil, subprocess, time
{imports}
def apply_operation(code, a, b):
    for _ in range(1 + ("GPUDEBUG_CACHE" in os.environ)):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            exec(code, globals(), {{"a": a, "b": b}})
        a, b = b, a

def test_operations():
    for code, a, b in {steps!r}:
        apply_operation(code, a.format(**ROOTS), b.format(**ROOTS))
    if os.environ.get("WAITS") and "GPUDEBUG_CACHE" in os.environ:
        with open("trial-waits", "w"):
            time.sleep(60)
    assert 1 == 2

ROOTS = dict(relative="files", absolute=os.path.dirname(__file__) + "/files", home=os.path.expanduser("~"), {fixed})
"""


def generate_steps(seed, names):
    generator = random.Random(seed)
    paths = [f"{{{root}}}/{name}" for root in ("relative", "absolute", "home", "fixed") for name in FILES]
    names = [*names, *generator.choices(names, k=10)]
    generator.shuffle(names)
    return [(OPERATIONS[name], *generator.sample(paths, 2)) for name in names]


def create_tree(project, directory, steps):
    """Return the three roots: one in the project, the home directory, and one that only a literal path names."""
    roots = [project.path / "files", directory / "home", directory / "fixed"]
    for root in roots:
        (root / "sub").mkdir(parents=True)
        for name in FILES:
            (root / name).write_text(f"user data {name}")
    imports = "import torch" * any("torch" in code for code, _, _ in steps)
    source = TEMPLATE.format(imports=imports, steps=steps, fixed=f"fixed={str(roots[2])!r}")
    project.write("test_a.py", textwrap.dedent(source))
    project.environ |= {"HOME": str(roots[1]), "TMPDIR": str(directory)}
    return roots


def read_tree(roots):
    entries = {}
    for index, root in enumerate(roots):
        for path in root.rglob("*"):
            content = Path(os.readlink(path)).name if path.is_symlink() else path.is_file() and path.read_bytes()
            # torch.save writes a random id.
            content = len(content) if content and content[:2] == b"PK" else content
            entries[index, str(path.relative_to(root))] = stat.filemode(path.lstat().st_mode), content
    return entries


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEED_COUNT", "3"))))
def test_the_tree_after_a_diagnosis_equals_the_tree_after_plain_pytest(new_project, tmp_path_factory, sandbox, seed):
    # The copy sandbox ends a trial at its first shell command, and importing torch takes long.
    excluded = [{"torch_save", "shell"}, {"torch_save"}, {"shell"} if sandbox == "copy" else set()][seed % 3]
    steps = generate_steps(f"{sandbox} {seed}", sorted(OPERATIONS.keys() - excluded))
    plain, project = new_project().disable_other_plugins(), new_project().disable_other_plugins()
    plain_roots = create_tree(plain, tmp_path_factory.mktemp("plain"), steps)
    roots = create_tree(project, tmp_path_factory.mktemp("diagnosed"), steps)
    original = read_tree(roots)
    assert plain.run().outcomes == {"failed": 1}
    arguments = ("--gpudebug=auto", f"--gpudebug-sandbox={sandbox}")
    if seed % 3 == 0:
        project.environ["WAITS"] = "1"
        with project.start(*arguments) as process:
            project.wait_for_open_file("trial-waits")
            os.killpg(process.pid, signal.SIGKILL)
        assert project.survivors() == []
    else:
        assert project.run(*arguments)["test_operations"]["trials"]
    assert read_tree(roots) == read_tree(plain_roots) != original


@pytest.mark.parametrize("seed", range(40))
def test_a_reset_of_the_written_paths_restores_the_private_copy(tmp_path, seed):
    """The policy logs the paths, as for a trial, and expands the placeholders among them."""
    original, generator = tmp_path / "project", random.Random(seed)
    for name in ("a", "d/a", "d/e/a", "d/e/b", "f/a", ".git/a"):
        (original / name).parent.mkdir(parents=True, exist_ok=True)
        (original / name).write_text(name)
    (scratch := tmp_path / "scratch").mkdir()
    spec = SandboxSpec(SandboxKind.COPY, str(scratch), str(tmp_path), os.getpid(), private_roots=(str(original),))
    private_copy = PrivateCopy(spec.copy_directory, [str(scratch)])
    private_copy.add_tree(str(original), is_unlimited=False)
    root = Path(spec.copy_directory + str(original))
    expected, expected_original = read_tree([root]), read_tree([original])
    operations = [
        ([Access.OPEN], lambda path: path.write_text("written")),
        ([Access.CHANGE], lambda path: path.chmod(0o750)),
        ([Access.CREATE], Path.mkdir),
        ([Access.REMOVE], Path.unlink),
        ([Access.CHANGE_ENTRY], Path.rmdir),
        *[([Access.CHANGE_ENTRY, Access.REPLACE], Path.rename)] * 3,
    ]
    names = ("a", "b", "d", "d/a", "d/e", "d/e/a", "f", "f/a", "f/e/a", "g", "g/a", "g/e/b", ".git", ".git/a")
    for trial_index in range(3):
        (job_directory := scratch / str(trial_index)).mkdir()
        policy = AccessPolicy(spec, job_directory, os.getpid())
        for accesses, operation in generator.choices(operations, k=25):
            paths = [root / name for name in generator.sample(names, len(accesses))]
            if not any(
                policy.check_write(str(path), each, os.getpid()) for path, each in zip(paths, accesses, strict=True)
            ):
                with contextlib.suppress(OSError):
                    operation(*paths)
        assert read_tree([root]) != expected
        private_copy.reset(
            path.removeprefix(spec.copy_directory) for path in read_path_log(job_directory / COPY_LOG_NAME)
        )
        assert (read_tree([root]), read_tree([original])) == (expected, expected_original)
