"""Inline files reach the model as text, under their names."""

import base64
import io

import pytest
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from proxy.history.pdf_text import MAX_PAGES
from tests.support.client import after, function_call, function_output, user


def dictionary(**entries):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})


def pdf(*pages, password=None):
    writer, file = PdfWriter(), io.BytesIO()
    font = dictionary(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page = writer.add_blank_page(200, 200)
        if text:
            content = StreamObject()
            content.set_data(f"BT /F 12 Tf 20 100 Td ({text}) Tj ET".encode())
            page.update(dictionary(Resources=dictionary(Font=dictionary(F=font))))
            page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file)
    return file.getvalue()


def inline(data, prefix="data:application/octet-stream;base64,"):
    return {"file_data": prefix + base64.b64encode(data).decode()}


def part(source):
    return [{"type": "input_file", "filename": "notes", **source}]


READABLE = {
    "data url": (inline("é東\n".encode()), "é東\n"),
    "bare base64": (inline(b"a,b", ""), "a,b"),
    "wrapped base64": ({"file_data": base64.encodebytes(b"x" * 100).decode().rstrip("=\n")}, "x" * 100),
    "percent-encoded": ({"file_data": "data:text/plain,a%20b"}, "a b"),
    "byte order mark": (inline("a".encode("utf-8-sig")), "a"),
    "pdf": (inline(pdf("One", "", "Two")), "One\n\nTwo"),
    "pdf that opens without a password": (inline(pdf("One", password="")), "One"),
}
UNREADABLE = {
    "scan": (inline(pdf("")), "no text"),
    "password": (inline(pdf("One", password="secret")), "password"),
    "damaged": (inline(pdf("One")[:100]), "damaged"),
    "too many pages": (inline(pdf(*[""] * (MAX_PAGES + 1))), "pages"),
    "binary": (inline(b"PK\x03\x04\0\0"), "neither UTF-8 text nor a PDF"),
    "not base64": ({"file_data": "plain words!"}, "base64"),
    "file id": ({"file_id": "file_1"}, "file_data"),
    "file id beside empty data": ({"file_id": "file_1", "file_data": ""}, "file_data"),
}


@pytest.mark.parametrize(("source", "text"), READABLE.values(), ids=READABLE)
async def test_a_file_becomes_text_and_stays_in_the_chain(gateway, engine, source, text):
    await gateway.create(input="b", **after(await gateway.create(input=[user(part(source))])))
    assert [asked["messages"][0] for asked in engine.requests] == [user(f'<file name="notes">\n{text}\n</file>')] * 2


async def test_a_tool_can_return_a_file(gateway, engine):
    await gateway.create(input=[user("a"), function_call("1"), function_output("1", part(inline(b"found")))])
    assert engine.said[-1] == ("tool", '<file name="notes">\nfound\n</file>')


@pytest.mark.parametrize(("source", "reason"), UNREADABLE.values(), ids=UNREADABLE)
async def test_a_file_that_cannot_be_read_is_named(gateway, source, reason):
    error = await gateway.refused(input=[user("a"), user(part(source))])
    assert (error["code"], error["param"]) == ("invalid_file", "input[1].content[0]")
    assert "'notes'" in error["message"] and reason in error["message"]


async def test_a_file_url_is_not_fetched(gateway, engine):
    assert (await gateway.refused(input=[user(part({"file_url": f"{engine.url}/notes"}))]))["code"] == "invalid_file"
    assert "/notes" not in engine.paths
