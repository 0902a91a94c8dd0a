"""Mount and network namespaces: every mount is read-only, and each private root has a copy-on-write overlay."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import stat
import struct
from pathlib import Path

from . import linux
from .private_copy import remove_tree
from .spec import SandboxSpec, is_beneath

SHARED_MEMORY_DIRECTORY = "/dev/shm"
# A user namespace may not clear these when it remounts.
_LOCKED_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _IFF_UP = 0x8914, 0x8916, 0x891C, 1


class Namespaces:
    """`parent` is that of the fork server that this process was forked from, whose writes it is to see."""

    def __init__(self, spec: SandboxSpec, parent: Namespaces | None) -> None:
        self._spec, self._parent = spec, parent
        self._writable_paths = list(filter(os.path.exists, (spec.scratch_directory, *spec.writable_paths)))
        self.upper_directories: dict[str, Path] = {}
        self.user_capabilities: int = parent.user_capabilities if parent else linux.get_effective_capabilities()
        self.devices: dict[str, int] = (
            parent.devices if parent else {root: os.stat(root).st_dev for root in spec.private_roots}
        )
        """The device of each private root outside the sandbox."""

    def enter(self, job_directory: Path, is_fork_server: bool) -> None:
        working_directory, open_files = os.getcwd(), _list_open_files() if self._parent else {}
        self._unshare()
        if self._parent:
            for root in reversed(self._parent.upper_directories):
                linux.unmount(root)
        else:
            self._make_mounts_read_only()
        # A lower layer may not lie inside another, so one that trials will stack on needs a file system of its own.
        self._mount_overlays(job_directory / "layers", is_fork_server or self._spec.has_layers_in_memory)
        if self._spec.isolates_network:
            _configure_loopback(self._spec.local_addresses)
        # Until they are opened again, these refer to the mounts that are now covered.
        os.chdir(working_directory)
        for descriptor, path in open_files.items():
            if self._is_overlaid(path):
                _reopen_file(descriptor, path)
        # The monitor reads the memory of a process that has more permitted capabilities than it has effective ones.
        linux.set_effective_capabilities(self.user_capabilities | linux.CAP_SYS_PTRACE)

    def remove_written_files(self) -> None:
        """Free their disk space before the next trial. The empty layers go with the job's directory."""
        for directory in self.upper_directories.values():
            if not os.access(directory, os.R_OK) or os.listdir(directory):
                remove_tree(directory)

    def find_pinned_file(self) -> str | None:
        """In a fork server, describe a file that a trial could not go on using in an overlay of its own."""
        for descriptor, path in _list_open_files().items():
            # SQLite refuses to write once its file has another inode.
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_RDWR and self._is_overlaid(path):
                return f"{path} is open for reading and writing"
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            if line.split()[1] == "rw-s" and os.path.isfile(path := line.split(None, 5)[-1]):
                return f"{path} is mapped for writing"
        return None

    def _is_overlaid(self, path: str) -> bool:
        return is_beneath(path, self._spec.private_roots) and not is_beneath(path, self._writable_paths)

    def _unshare(self) -> None:
        linux.set_effective_capabilities()
        flags, uid, gid = os.CLONE_NEWNS | os.CLONE_NEWNET * self._spec.isolates_network, os.getuid(), os.getgid()
        try:
            # A user namespace would hide the owners of other users' files from root.
            linux.call_libc("unshare", flags)
        except PermissionError:
            linux.call_libc("unshare", flags | os.CLONE_NEWUSER)
            for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
                Path("/proc/self", name).write_text(text)
        linux.mount("", "/", linux.MS_REC | linux.MS_SLAVE)

    def _make_mounts_read_only(self) -> None:
        for path in self._writable_paths:
            linux.mount(path, path, linux.MS_BIND | linux.MS_REC)
        for path, options in dict(linux.list_mounts()).items():
            if "rw" in options and not is_beneath(path, ["/proc", *self._writable_paths]):
                flags = sum(_LOCKED_FLAGS.get(option, 0) for option in options)
                try:
                    linux.mount("", path, linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | flags)
                except OSError:
                    # A mount that is covered, or that this user cannot reach, cannot be written either.
                    if os.path.ismount(path) and os.access(path, os.X_OK if os.path.isdir(path) else os.W_OK):
                        raise

    def _mount_overlays(self, layers_directory: Path, is_in_memory: bool) -> None:
        with contextlib.ExitStack() as descriptors:

            def pin_path(path: str | Path) -> str:
                """Return a name for `path` that outlasts a mount above it, and has no comma or colon."""
                descriptors.callback(os.close, descriptor := os.open(path, os.O_PATH))
                return f"/proc/self/fd/{descriptor}"

            options = {}
            for index, root in enumerate(sorted(self._spec.private_roots)):
                layer = layers_directory / str(index)
                _create_layer(root, layer, is_in_memory)
                lower = [str(self._parent.upper_directories[root]), root] if self._parent else [root]
                upper, work = pin_path(layer / "upper"), pin_path(layer / "work")
                options[root] = f"lowerdir={':'.join(map(pin_path, lower))},upperdir={upper},workdir={work}"
                self.upper_directories[root] = layer / "upper"
            covered_paths = {path: pin_path(path) for path in self._writable_paths if is_beneath(path, options)}
            for root, layer_options in options.items():
                _mount_overlay(root, f"{layer_options},{self._spec.overlay_options}")
            for path, source in covered_paths.items():
                linux.mount(source, path, linux.MS_BIND | linux.MS_REC)


def _create_layer(root: str, layer: Path, is_in_memory: bool) -> None:
    layer.mkdir(parents=True)
    if root == SHARED_MEMORY_DIRECTORY:
        # CUDA cannot pin the pages of a file on disk, and a test may fail for the size of /dev/shm.
        usage = os.statvfs(root)
        linux.mount("tmpfs", str(layer), 0, "tmpfs", f"size={max(usage.f_bavail, 16) * usage.f_frsize}")
    elif is_in_memory:
        linux.mount("tmpfs", str(layer), 0, "tmpfs")
    (layer / "work").mkdir()
    (layer / "upper").mkdir()
    # The overlay's root takes its mode from here, and has this user as its owner.
    status = os.stat(root)
    mode = stat.S_IMODE(status.st_mode)
    (layer / "upper").chmod(mode if os.getuid() in (0, status.st_uid) else mode & ~0o700 | (mode & 7) << 6)


def _mount_overlay(root: str, options: str) -> None:
    try:
        # Otherwise unmounting syncs the whole file system of the upper layer.
        linux.mount("overlay", root, 0, "overlay", f"{options},volatile")
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        linux.mount("overlay", root, 0, "overlay", options)


def _configure_loopback(local_addresses: tuple[str, ...]) -> None:
    """Also give it the machine's IPv4 addresses, since ranks may meet at the host name."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        for index, address in enumerate(text for text in local_addresses if ":" not in text):
            for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.255")):
                data = struct.pack("16sH2x4s16x", b"lo:%d" % index, socket.AF_INET, socket.inet_aton(value))
                with contextlib.suppress(OSError):
                    fcntl.ioctl(control, request, data)


def _list_open_files() -> dict[int, str]:
    links = {int(name): f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")}
    paths = {descriptor: os.readlink(link) for descriptor, link in links.items() if os.path.exists(link)}
    return {descriptor: path for descriptor, path in paths.items() if os.path.isfile(path) or os.path.isdir(path)}


def _reopen_file(descriptor: int, path: str) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    reopened = os.open(path, flags)
    if os.path.isfile(path) and not flags & os.O_PATH:
        os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(reopened, descriptor, os.get_inheritable(descriptor))
    os.close(reopened)
