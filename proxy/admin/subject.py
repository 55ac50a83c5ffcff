"""Whose records are wanted, and where the catalog has them."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from proxy.store.catalog import Catalog, Entry, EntryKind, Filter
from proxy.wire.caller import short_name, tenant_digest


class Subject(NamedTuple):
    """A tenant, or one of its users."""

    tenant: str
    user: str | None = None
    digests: tuple[str, ...] = ()
    """Of sign-on users who are known to be the tenant's."""

    @property
    def own_digests(self) -> tuple[str, ...]:
        """The ids in the store under which everything is the subject's, whatever user a request named."""
        return self.digests if self.user is None else (sign_on_digest(self.tenant, self.user),)

    def filters(self, kind: EntryKind) -> list[Filter]:
        """Filters that together admit the subject's entries, each once.

        A row that was indexed after it had been stored is under its tenant's digest, unless the settings named that.
        """
        shared = [Filter(kind, team, self.user) for team in (self.tenant, sign_on_digest(self.tenant, ""))]
        return [*shared, *(Filter(kind, digest) for digest in self.own_digests)]

    async def entries(self, catalog: Catalog, kind: EntryKind) -> AsyncGenerator[list[Entry]]:
        """All its entries of one kind, a few at a time."""
        for wanted in self.filters(kind):
            async for entries in catalog.find(wanted):
                yield entries

    def owns_tree(self, partition: str) -> bool:
        """Whether all is the subject's in a tree in which something is."""
        return self.user is None or partition.partition(".")[0] in self.own_digests

    def is_user(self, name: str) -> bool:
        """Whether a name in an entry is that of the subject's user."""
        return self.user is not None and name == short_name(self.user)

    def users_of(self, entry: Entry) -> tuple[str, ...]:
        """The users to show for one of its entries. An old one lacks the name of its sign-on user."""
        return (short_name(self.user),) if self.user and entry.team in self.own_digests else entry.users


def sign_on_digest(tenant: str, user: str) -> str:
    """The id in the store of a team's sign-on user, or with no user of the team itself."""
    return tenant_digest("name", tenant, user.encode().decode("latin-1"))  # As the header's bytes are read.
