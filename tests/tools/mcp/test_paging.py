"""A listing in pages, from servers whose cursors work and from those whose cursors do not."""

from itertools import count

import pytest

FRESH = map(str, count())


@pytest.mark.parametrize(
    "pages",
    [
        {None: (["add"], "a"), "a": ([], "b"), "b": (["pay"], None)}.get,
        lambda cursor: (["add", "pay"], "same"),
        lambda cursor: ([] if cursor else ["add", "pay"], "same"),
        {None: (["add"], "a"), "a": (["pay"], "b"), "b": (["add"], "a")}.get,
        lambda cursor: (["add", "pay"], next(FRESH)),
    ],
    ids=["sound", "stuck", "stuck at the end", "cycling", "ignored"],
)
async def test_each_tool_is_listed_once(replica_a, mcp_server, pages):
    mcp_server.pages = pages
    response = await replica_a.create(input="a", tools=[mcp_server.tool()])
    assert [tool["name"] for tool in response["output"][0]["tools"]] == ["add", "pay"]


async def test_a_listing_without_end_is_given_up(replica_a, mcp_server):
    mcp_server.pages = lambda cursor: ([], next(FRESH))
    assert "50 pages" in (await replica_a.refused(424, input="a", tools=[mcp_server.tool()]))["message"]
