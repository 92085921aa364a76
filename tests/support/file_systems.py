"""A real mounted bucket, and the local disk made to behave as stricter mounts and NFS do."""

import builtins
import contextlib
import errno
import io
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest


@contextlib.contextmanager
def mounted_bucket(folder):
    """rclone keeps the bucket in its own memory, so no network is involved."""
    if not (shutil.which("rclone") and os.access("/dev/fuse", os.W_OK)):
        pytest.skip("needs rclone and FUSE")
    log = folder.with_name("rclone.log")
    with subprocess.Popen(["rclone", "mount", ":memory:bucket", folder, "--log-file", log]) as rclone:
        try:
            deadline = time.monotonic() + 30
            while not os.path.ismount(folder):
                if rclone.poll() is not None or time.monotonic() > deadline:
                    pytest.skip(f"FUSE is not allowed here: {log.read_text()[-300:]}")
                time.sleep(0.05)
            yield folder
        finally:
            rclone.terminate()


def _refuse(number):
    def refuse(path, *_, **__):
        raise OSError(number, os.strerror(number), str(path))

    return refuse


@contextlib.contextmanager
def strict_mount(renames_files=True):
    """As gcsfuse without hierarchical names, or with ``renames_files=False`` as Mountpoint for Amazon S3."""
    rename, mkdir, real_open = os.rename, os.mkdir, io.open

    def rename_files_only(source, target):
        return (rename if renames_files and not os.path.isdir(source) else _refuse(errno.ENOSYS))(source, target)

    def mkdir_on_every_node(path, *args):
        if not os.path.isdir(path):
            with contextlib.suppress(FileExistsError):
                mkdir(path, *args)

    def open_without_rewriting(path, mode="r", *args, **kwargs):
        rewrites = set(mode) & set("wa+") and not isinstance(path, int) and os.path.isfile(path)
        return (_refuse(errno.EPERM) if rewrites else real_open)(path, mode, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("link", "symlink", "chmod", "fchmod", "truncate", "ftruncate", "utime"):
            patch.setattr(os, name, _refuse(errno.EPERM))
        for name in ("rename", "replace"):
            patch.setattr(os, name, rename_files_only)
        patch.setattr(os, "mkdir", mkdir_on_every_node)
        for module in (io, builtins):
            patch.setattr(module, "open", open_without_rewriting)
        yield


@contextlib.contextmanager
def nfs_client(root):
    """A name that was missing stays so, until this process makes it or opens the folder that holds it."""
    missing = set()

    def caching(original, makes=lambda *_: False):
        def call(path, *args, **kwargs):
            if isinstance(path, int) or not Path(path).is_relative_to(root):
                return original(path, *args, **kwargs)
            path = Path(path)
            if makes(*args):
                missing.discard(path)
            if missing & {path, *path.parents}:
                _refuse(errno.ENOENT)(path)
            try:
                result = original(path, *args, **kwargs)
            except FileNotFoundError:
                missing.add([name for name in (path, *path.parents) if not os.access(name, os.F_OK)][-1])
                raise
            if original in opens_folder:
                missing.difference_update([name for name in missing if name.parent == path])
            return result

        return call

    opens_folder = (os.scandir, os.listdir)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "lstat", "scandir", "listdir"):
            patch.setattr(os, name, caching(getattr(os, name)))
        patch.setattr(os, "mkdir", caching(os.mkdir, lambda *_: True))
        patch.setattr(os, "open", caching(os.open, lambda flags, *_: flags & os.O_CREAT))
        yield missing


@contextlib.contextmanager
def before_each_change(action):
    """Calls ``action(name, path)`` before each call that changes a folder. The action's own calls pass unseen."""
    busy = []

    def watching(name, original):
        def call(*args, **kwargs):
            if not busy and (name != "open" or args[1] & os.O_CREAT):
                busy.append(name)
                try:
                    action(name, Path(args[1 if name in ("link", "rename", "replace") else 0]))
                finally:
                    busy.clear()
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "mkdir", "link", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watching(name, getattr(os, name)))
        yield
