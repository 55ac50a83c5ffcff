"""An MCP server as a request declares it in `tools`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal, override

from pydantic import AfterValidator, Field, StringConstraints

from proxy.wire.codec import Json
from proxy.wire.tools import GroupName, HostedDeclaration

MAX_HEADERS = 64
"""Headers for one server, and fields in its URL's query. Every result is searched for each one's value."""

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")]
HeaderValue = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]*$")]
Headers = Annotated[dict[HeaderName, HeaderValue], Field(max_length=MAX_HEADERS)]


class _Names(list[str]):
    """A list that is searched as fast as a set. Its order counts, as a part of a listing's id."""

    @cached_property
    def _members(self) -> frozenset[str]:
        return frozenset(self)

    @override
    def __contains__(self, name: object) -> bool:
        return name in self._members


def _with_short_query(url: str) -> str:
    if url.partition("?")[2].count("&") >= MAX_HEADERS:
        raise ValueError(f"its query has more than {MAX_HEADERS} fields")
    return url


ToolNames = Annotated[list[str], AfterValidator(lambda names: _Names(names))]


@dataclass(slots=True)
class ToolFilter:
    """Selects some of a server's tools."""

    tool_names: ToolNames | None = None
    read_only: bool | None = None


@dataclass(slots=True)
class ApprovalRules:
    """Which of a server's tools always need approval, and which never do."""

    always: ToolFilter | None = None
    never: ToolFilter | None = None


@dataclass(slots=True)
class McpServer(HostedDeclaration):
    """An entry of `tools` with the type `mcp`."""

    server_label: GroupName
    server_url: Annotated[str, AfterValidator(_with_short_query)]
    server_description: str | None = None
    allowed_tools: ToolNames | ToolFilter | None = None
    require_approval: Literal["always", "never"] | ApprovalRules | None = None
    authorization: HeaderValue | None = field(default=None, repr=False)
    headers: Headers | None = field(default=None, repr=False)

    @property
    def public_url(self) -> str:
        """The URL without its query, which may hold a key."""
        return self.server_url.partition("?")[0]

    @property
    @override
    def holds_credentials(self) -> bool:
        return bool(self.authorization or self.headers or self.public_url != self.server_url)

    @override
    def redactions(self) -> Json:
        return {"server_url": self.public_url, "authorization": None, "headers": None}
