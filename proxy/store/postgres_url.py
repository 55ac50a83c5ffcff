"""Turns a PostgreSQL URL, as libpq reads it, into what the driver takes."""

import re
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from pydantic import ByteSize, TypeAdapter, ValidationError

from proxy.settings import SettingsError

_HOST = re.compile(r"(\[[^\]]+\]|[^:\[\]]*)(:\d{1,5})?")
_TUNING = re.compile(r"connect_timeout|tcp_user_timeout|keepalives\w*|load_balance_hosts|fallback_application_name")
"""Options of libpq that the driver lacks. The gateway has timeouts of its own, so it can do without them."""
_PROTECTIONS = ("channel_binding", "gssencmode")
"""The driver lacks these too. To ignore a demand for one would be unsafe."""


class PostgresUrl:
    """Where the database is. The error for a bad URL never quotes it, since any part might be a password."""

    def __init__(self, url: str) -> None:
        # Only the hosts are set apart, since `urlsplit` refuses a list of them that has an IPv6 address.
        authority, rest = re.split(r"(?=[/?#]|\Z)", url.partition("://")[2], maxsplit=1)
        login, _, hosts = authority.rpartition("@")
        parts = urlsplit(f"//{rest}")
        self._login = f"{quote(login, safe='%:')}@" if login else ""
        self._hosts, self._path = hosts.split(","), parts.path
        self._options = options = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
        is_whole = not parts.fragment and "@" not in parts.path and all(map(str.isidentifier, options))
        if not (is_whole and all(map(_HOST.fullmatch, self._hosts))):
            raise SettingsError("write a PostgreSQL URL as postgresql://USER:PASSWORD@HOST:5432/NAME, percent-encoded")
        for name in _PROTECTIONS:
            if options.pop(name, "") == "require":
                raise SettingsError(f"a PostgreSQL URL cannot have {name}=require; use sslmode=verify-full instead")
        for name in [*filter(_TUNING.fullmatch, options)]:
            del options[name]
        try:
            self.disk_size = int(TypeAdapter(ByteSize).validate_python(options.pop("disk_size", 0)))
        except ValidationError:
            raise SettingsError("write the disk_size of a PostgreSQL URL in bytes, or such as 200GiB") from None
        self._trusts_system = options.get("sslrootcert") == "system"
        options.setdefault("target_session_attrs", "primary")  # A standby would answer reads with old rows.
        options.setdefault("application_name", "responses-gateway")

    def arguments(self) -> dict[str, Any]:
        """Those of `asyncpg.connect`."""
        dsn = f"postgresql://{self._login}{','.join(self._hosts)}{self._path}?{urlencode(self._options)}"
        return {"dsn": dsn, "ssl": True if self._trusts_system else None}

    def rotate_hosts(self) -> None:
        """Puts the first host last. The driver would wait for one that is silent, and never try the others."""
        self._hosts.append(self._hosts.pop(0))
