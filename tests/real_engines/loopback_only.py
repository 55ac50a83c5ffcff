"""Runs a command in a new network namespace that has only loopback: `python loopback_only.py COMMAND...`.

SGLang opens one port on every address, whatever its `--host`. In here, nothing else can reach that port, and the
engines can reach nothing.
"""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1
_MARKER = "LOOPBACK_ONLY_NAMESPACE"


def is_inside():
    """Whether this process is in a namespace that this program made."""
    return os.environ.get(_MARKER) == os.readlink("/proc/self/ns/net")


def enter_namespace():
    user, group = os.geteuid(), os.getegid()
    try:
        os.unshare(os.CLONE_NEWNET)
    except PermissionError:
        # Anyone may have a network of their own inside a user namespace of their own, as with `unshare -rn`.
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def bring_loopback_up():
    """Does what `ip link set lo up` does, on machines without iproute2 too."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    try:
        enter_namespace()
        bring_loopback_up()
    except OSError as error:
        sys.exit(f"The engines need a network namespace, and none could be made ({error}). Allow user namespaces.")
    os.environ[_MARKER] = os.readlink("/proc/self/ns/net")
    os.execvp(sys.argv[1], sys.argv[1:])
