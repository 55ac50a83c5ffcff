"""An MCP server as a request declares it in `tools`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, override

from pydantic import Field, StringConstraints

from proxy.wire.codec import Json
from proxy.wire.tools import HostedDeclaration, Name

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")]
HeaderValue = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]*$")]


@dataclass(slots=True)
class ToolFilter:
    """Selects some of a server's tools."""

    tool_names: list[str] | None = None
    read_only: bool | None = None


@dataclass(slots=True)
class ApprovalRules:
    """Which of a server's tools always need approval, and which never do."""

    always: ToolFilter | None = None
    never: ToolFilter | None = None


@dataclass(slots=True)
class McpServer(HostedDeclaration):
    """An entry of `tools` with the type `mcp`."""

    server_label: Name
    server_url: str
    server_description: str | None = None
    allowed_tools: list[str] | ToolFilter | None = None
    require_approval: Literal["always", "never"] | ApprovalRules | None = None
    authorization: HeaderValue | None = field(default=None, repr=False)
    headers: dict[HeaderName, HeaderValue] | None = field(default=None, repr=False)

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
