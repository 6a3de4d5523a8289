"""Run a command in which Ray may start. The Ray benchmark uses it too.

Ray asks cloud metadata addresses, even with its statistics off, unless its home has a bootstrap file. As a second
guard, the command gets a network namespace with nothing but loopback.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

NO_NAMESPACE = "Ray is started only in a network namespace, and none can be made here"
_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def can_isolate():
    try:
        return subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def isolated(*command):
    return ["unshare", "-rn", sys.executable, __file__, *map(str, command)]


def check_isolated():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], NO_NAMESPACE
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists() and os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, since Ray's sockets lie in it
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}  # the first means loopback
        check_isolated()
        sys.exit(subprocess.call(sys.argv[1:]))
