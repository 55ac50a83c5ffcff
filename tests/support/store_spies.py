"""Ways to watch and alter what a gateway in this process asks of its store."""

from collections import Counter

from proxy.store.backend import Put, StoreError


def intercept_store(gateway, wrap, *operations):
    """Replaces each of the backend's `operations` with `wrap(name, operation)`."""
    backend = gateway.store.backend
    for name in operations:
        setattr(backend, name, wrap(name, getattr(backend, name)))


def _is_housekeeping(arguments):
    """Whether a call is one that a worker makes on a timer, for its secrets or the usage ledger."""
    return any(repr(partition) in repr(arguments[0]) for partition in ("secrets", "usage"))


def record_store_traffic(gateway):
    """Returns a counter of the `rows` that are read from the store, and of the `bytes` that are read or written."""
    traffic = Counter()

    def wrap(name, operation):
        async def weighed(*arguments, **options):
            result = await operation(*arguments, **options)
            if _is_housekeeping(arguments):
                return result
            if name == "apply":
                traffic["bytes"] += sum(len(getattr(write, "data", b"")) for write in arguments[1].writes)
            else:
                rows = [row for _, row in result.rows] if name == "walk" else [row for row in result if row]
                traffic.update(rows=len(rows), bytes=sum(len(row.data) for row in rows))
            return result

        return weighed

    intercept_store(gateway, wrap, "read", "walk", "apply")
    return traffic


class WriteFault:
    """Fails a gateway's next write to a row whose key starts with `prefix`, and then every call while `is_down`.

    The write is made first if it `lands`. If the store does not `go_down`, that write is the only failure.
    """

    def __init__(self, gateway, prefix, *, lands, in_doubt=True, go_down=False):
        self.is_down = self.has_struck = False

        def wrap(name, operation):
            async def faulty(*arguments, **options):
                if self.is_down:
                    raise StoreError("down")
                puts = [write for write in arguments[1].writes if type(write) is Put] if name == "apply" else []
                if self.has_struck or not any(put.key[0] == prefix and len(put.key) == 33 for put in puts):
                    return await operation(*arguments, **options)
                self.has_struck = True
                if lands:
                    await operation(*arguments, **options)
                self.is_down = go_down
                raise StoreError("timed out", in_doubt=in_doubt)

            return faulty

        intercept_store(gateway, wrap, "read", "walk", "apply")


def record_store_calls(gateway):
    """Returns a list that gains (operation, rows walked) for each round trip to the store."""
    trips = []

    def wrap(name, operation):
        async def counted(*arguments, **options):
            result = await operation(*arguments, **options)
            if not _is_housekeeping(arguments):
                trips.append((name, len(result.rows) if name == "walk" else None))
            return result

        return counted

    intercept_store(gateway, wrap, "read", "walk", "apply")
    return trips
