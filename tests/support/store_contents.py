"""All that a store holds, read through its backend, in a form that can be compared with another's."""


async def everything(backend):
    found = {}
    async for keys in backend.scan():
        rows = [key for key in keys if key.kind == "row"]
        places = [key[:2] for key in rows]
        for key, row, head in zip(rows, await backend.read(places), await backend.heads(places), strict=True):
            if row:
                found[key] = row, head
        for key in keys:
            if key.kind == "log" and (entries := await backend.read_log(*key[:2], 0, 10**6)):
                found[key] = entries
            elif key.kind == "index":
                (found[key],) = await backend.read_indexes([key[:2]], 10**6)
    return found
