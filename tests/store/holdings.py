"""What a gateway's store holds, read through its backend."""

from proxy.store.records import unpack


async def rows(gateway, prefix=""):
    """Each row in the partitions whose names start with `prefix`, by (partition, key)."""
    backend, found = gateway.store.backend, {}
    async for keys in backend.scan():
        places = [
            (each.partition, each.key) for each in keys if each.kind == "row" and each.partition.startswith(prefix)
        ]
        found |= {place: row for place, row in zip(places, await backend.read(places), strict=True) if row}
    return found


async def pooled_copies(gateway, text):
    return sum(text.encode() in unpack(row.data) for row in (await rows(gateway, "pool")).values() if row.data)


async def stored_bytes(gateway):
    return await gateway.store.catalog.bytes_of("team")


async def is_clean(gateway):
    """Whether the pools and the catalog hold nothing of any row."""
    indexes = [key async for keys in gateway.store.backend.scan() for key in keys if key.kind == "index"]
    return not (
        await rows(gateway, "pool")
        or any(row.data or row.number for row in (await rows(gateway, "catalog")).values())
        or any(index.partition.startswith("catalog") for index in indexes)
    )
