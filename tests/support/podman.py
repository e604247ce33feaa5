"""Real podman, with a store of its own and an image made of this machine's BusyBox and curl."""

import atexit
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.paths import skip_for_want_of

IMAGE = "localhost/evalenv-test"
# These work also where podman itself runs in a container.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{0}/state"
"""
STORAGE_CONF = """
[storage]
driver = "vfs"
graphroot = "{0}/store"
rootless_storage_path = "{0}/store"
runroot = "{0}/run"
"""


def use_podman(monkeypatch):
    if not all(map(shutil.which, ("podman", "runc", "busybox", "curl"))):
        skip_for_want_of("podman: run `tests/tools/podman`")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    for name, value in _store_with_image().items():
        monkeypatch.setenv(name, value)
    return {"use": "container", "image": IMAGE, "engine": "podman"}


def containers():
    return _output("podman", "ps", "--all", "--quiet").split()


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def _store_with_image():
    folder = Path(tempfile.mkdtemp(prefix="podman-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    env = {}
    for name, text in (("CONTAINERS_CONF", CONTAINERS_CONF), ("CONTAINERS_STORAGE_CONF", STORAGE_CONF)):
        (folder / name).write_text(text.format(folder))
        env[name] = str(folder / name)
    (root := folder / "root").mkdir()
    copies = {"/bin/busybox": shutil.which("busybox"), "/bin/curl": shutil.which("curl")}
    copies |= {path: path for path in re.findall(r"/\S+", _output("ldd", copies["/bin/curl"]))}
    # Claude Code and Python link these too.
    libc = next(Path(path) for path in copies if "libc.so" in path)
    copies |= {
        str(path): path for name in ("rt", "pthread", "dl", "m", "util") for path in libc.parent.glob(f"lib{name}.so.*")
    }
    for inside, outside in copies.items():
        (root / inside[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(outside, root / inside[1:])
    for name in set(_output("busybox", "--list").split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    _output("tar", "-cf", folder / "image.tar", "-C", root, ".")
    command = ["podman", "import", "--change", "ENV OF_THE_IMAGE=kept", folder / "image.tar", IMAGE]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | env)
    return env
