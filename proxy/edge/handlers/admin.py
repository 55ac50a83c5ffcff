"""The routes under /admin."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import asdict
from starlette.types import Receive, Scope, Send

from proxy.admin.erasure import Erasure
from proxy.admin.export import Export
from proxy.admin.listing import list_page
from proxy.admin.subject import Subject
from proxy.edge.gateway import Gateway
from proxy.edge.handlers.admin_query import AdminQuery
from proxy.edge.request import Request
from proxy.edge.response import BodyWriter, Response, json_response
from proxy.observe.logs import Fields, log
from proxy.store.catalog import EntryKind, Filter
from proxy.store.usage import read_usage
from proxy.turn.cancel_scope import CancelScope
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError, internal_error, invalid, missing

type Write = Callable[[bytes], Awaitable[None]]

_FILTERS = ("tenant", "user", "model", "since", "until")
_STATUSES = ("queued", "in_progress", "completed", "incomplete", "failed", "cancelled")
_PRIVATE = {"cache-control": "no-store"}
_CHUNK = 64 * 1024
_TO_SPACES = bytes.maketrans(b"\n\r\t", b"   ")
_LINE_SEPARATORS = {mark.encode(): b"\\u%04x" % ord(mark) for mark in "\x85\u2028\u2029"}


async def _list(kind: EntryKind, request: Request, gateway: Gateway) -> Response:
    query = AdminQuery(request, *_FILTERS, "status", "after", "limit", "order")
    after, limit, order = request.page_options()
    if order != "desc":
        raise invalid("order", "This list is always newest first. Use 'until' to reach older records.")
    if (status := query.get("status")) not in (None, *_STATUSES):
        raise invalid("status", f"'status' must be one of {', '.join(_STATUSES)}.")
    wanted = Filter(kind, query.tenant, query.get("user"), query.get("model"), status, *query.period())
    is_indexing = gateway.admin.indexer.is_indexing
    page = await list_page(gateway.store.catalog, wanted, after, limit)
    return json_response(page | {"indexing": is_indexing}, headers=_PRIVATE)


list_responses = partial(_list, "r")
list_conversations = partial(_list, "c")


async def usage(request: Request, gateway: Gateway) -> Response:
    query = AdminQuery(request, *_FILTERS)
    (since, until), user, model = query.days(), query.get("user"), query.get("model")
    await gateway.limits.usage.flush()

    async def produce(write: Write) -> None:
        await write(b'{"object":"list","data":[')
        comma, backend = b"", gateway.store.backend
        async for row in read_usage(backend, tenant=query.tenant, user=user, model=model, since=since, until=until):
            await write(comma + encode(row))
            comma = b","
        await write(b'],"has_more":false}')

    return _StreamedResponse(request, produce, {"content-type": "application/json"})


async def _subject(request: Request, gateway: Gateway) -> tuple[Subject, int]:
    query = AdminQuery(request, "tenant", "user")
    query.refuse_empty()
    if query.tenant is None:
        raise missing("tenant")
    await gateway.limits.usage.flush()
    return await gateway.admin.subject(query.tenant, query.get("user"))


def _log(event: str, request: Request, subject: Subject, more: Json) -> None:
    fields = {
        "request_id": request.caller.request_id,
        "key": "tenant" if request.caller.policy else "operator",
        "tenant": subject.tenant,
        "scope": "tenant" if subject.user is None else "user",
    }
    log.info(Fields(event, fields | more))


async def export(request: Request, gateway: Gateway) -> Response:
    subject, unattributed = await _subject(request, gateway)

    async def produce(write: Write) -> None:
        records, is_complete = 0, False

        async def emit(record: Json) -> None:
            nonlocal records
            records += 1
            await write(_line(record))

        try:
            await Export(gateway.store, subject, emit).run()
            is_complete = True
        finally:
            _log("exported", request, subject, {"complete": is_complete, "records": records})

    headers = {"content-type": "application/x-ndjson", "x-unattributed-records": str(unattributed)}
    return _StreamedResponse(request, produce, headers)


async def erase(request: Request, gateway: Gateway) -> Response:
    """It goes on if its client leaves."""
    if int(request.headers.get(b"content-length", 0)) or b"transfer-encoding" in request.headers:
        raise invalid(None, "This route takes no body. Give 'tenant' and 'user' in the query.")
    if not request.query:  # Even a tenant's own key has to say so in order to erase the whole tenant.
        raise missing("tenant")
    subject, unattributed = await _subject(request, gateway)
    erasure, is_complete = Erasure(gateway.resources, subject), False
    try:
        await erasure.run()
        is_complete = True
    finally:
        counts = asdict(erasure.erased) | {"unattributed": unattributed}
        _log("erased", request, subject, {"complete": is_complete} | counts)
    return json_response({"object": "erasure", "tenant": subject.tenant, "user": subject.user} | counts)


def _line(record: Json) -> bytes:
    """A record as one line. Stored JSON has its sender's spacing, and some readers end lines at Unicode marks too."""
    line = encode(record).translate(_TO_SPACES)
    for mark, escaped in _LINE_SEPARATORS.items():
        line = line.replace(mark, escaped)
    return line + b"\n"


class _StreamedResponse:
    """A body of any length, which `produce` writes.

    A failure within the first chunk is an HTTP status. A later one ends the body with the error, and then the
    connection without the last chunk, so that no client takes the body for whole.
    """

    def __init__(self, request: Request, produce: Callable[[Write], Awaitable[None]], headers: dict[str, str]) -> None:
        self._request = request
        self._produce = produce
        self._headers = [(name.encode(), value.encode()) for name, value in (headers | _PRIVATE).items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, pending, work = BodyWriter(send), bytearray(), CancelScope()

        async def flush(*, last: bool = False) -> None:
            if not writer.started:
                await writer.start(200, self._headers)
            chunk = bytes(pending)
            pending.clear()
            await writer.write(chunk, last=last)

        async def write(data: bytes) -> None:
            for start in range(0, len(data), _CHUNK):
                pending.extend(data[start : start + _CHUNK])
                if len(pending) >= _CHUNK:
                    await flush()

        try:
            with self._request.cancel_on_disconnect(work), work:
                await self._produce(write)
        except Exception as failure:
            if writer.started:
                error = failure if isinstance(failure, ApiError) else internal_error()
                pending.extend(_line({"object": "error", "error": error.fields()}))
                await flush()
            raise
        await flush(last=True)
