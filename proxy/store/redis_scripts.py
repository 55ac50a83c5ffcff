"""The Lua scripts of the Redis backend."""

from hashlib import sha1
from importlib.resources import files

type Argument = str | bytes | int

_DRAGONFLY_FLAGS = b"--!df flags=allow-undeclared-keys\n"
"""The scripts make their keys from a prefix, which Dragonfly allows only so. To Redis and Valkey it is a comment."""


class Script:
    """A script from the folder `lua`. One that writes is run within the frame `write.lua`."""

    def __init__(self, name: str, *, writes: bool = False) -> None:
        self._source = _read(name)
        if writes:
            self._source = b"local function run(now)\n%b\nend\n%b" % (self._source, _read("write"))
        self._source = _DRAGONFLY_FLAGS + self._source
        self._digest = sha1(self._source, usedforsecurity=False).hexdigest().encode()

    def command(self, key: str, *arguments: Argument, cached: bool = True) -> tuple[Argument, ...]:
        """The command that runs it: by its digest, unless the server has said that it is not `cached`."""
        # With two keys that do not exist, a Cluster that is moving the slot says "try again". With one, it would run
        # the script on a node that has only some of the partition.
        operands = (b"2", name := key.encode(), name + b"-", *arguments)
        return ("EVALSHA", self._digest, *operands) if cached else ("EVAL", self._source, *operands)


def _read(name: str) -> bytes:
    return (files(__package__) / "lua" / f"{name}.lua").read_bytes()


APPLY, SET_LEASE = Script("apply", writes=True), Script("set_lease", writes=True)
HAS_ENTRY = Script("has_entry", writes=True)
WALK, READ_LEASES = Script("walk"), Script("read_leases")
