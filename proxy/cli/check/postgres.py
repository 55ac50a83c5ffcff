"""For a PostgreSQL store: the cure for each way to fail, and the settings that decide what it keeps."""

from collections.abc import Awaitable, Callable
from typing import Any

from proxy.cli.check.findings import Finding

_SETTINGS = ["server_version", "fsync", "synchronous_commit", "full_page_writes", "synchronous_standby_names"]
_SETTINGS += ["autovacuum", "track_counts", "max_connections"]
_TABLES = ("rg_rows", "rg_logs", "rg_members", "rg_leases", "rg_receipts")
_LACKING_RIGHTS = """
    SELECT DISTINCT name FROM unnest($1::text[]) name, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
    WHERE NOT has_table_privilege(name, privilege) ORDER BY name
"""
_GRANT = "Make this user the database's owner, or grant it CREATE on the schema and all rights on the tables rg_*."
_REMEDIES = {
    "newer release": "Upgrade the gateway, or restore a backup from before that release.",
    "the gateway needs": "Upgrade PostgreSQL.",
    "permission denied": _GRANT,
    "no schema has been selected": _GRANT,
    "password": "Put the right login in --store: postgresql://USER:PASSWORD@HOST:5432/NAME, percent-encoded.",
    "pg_hba": "Allow this user and address in pg_hba.conf. It may demand TLS: ?sslmode=verify-full.",
    "does not exist": "Create the database and its user, or correct --store. The gateway creates its own tables.",
    "read-only": "Name the primary in --store, or list every host: postgresql://USER@ONE,TWO/NAME.",
    "target attribute": "Name the primary in --store, or list every host: postgresql://USER@ONE,TWO/NAME.",
    "ssl": "Correct sslmode in --store, or name the authority of the server's certificate with sslrootcert.",
    "too many": "Raise max_connections.",
}
NOTICES_FIX = "Connect directly, or through a pooler in session mode. One in transaction mode drops LISTEN."
ROOM_FIX = "Add the size of its disk to --store, such as ?disk_size=200GiB. Until then, one team can fill it."


def remedy(cause: str) -> str:
    cures = (cure for words, cure in _REMEDIES.items() if words in cause.lower())
    return next(cures, "Start PostgreSQL, or correct --store.")


async def configuration(query: Callable[..., Awaitable[list[Any]]]) -> list[Finding]:
    """`query` is that of a `PostgresBackend`."""
    settings = dict(await query("info", "SELECT name, current_setting(name) FROM unnest($1::text[]) name", _SETTINGS))
    version = f"PostgreSQL {settings['server_version'].split()[0]}, with {settings['max_connections']} connections"
    findings = [Finding("ok", "version", version), _durability(settings), _vacuum(settings)]
    if lacking := [name for (name,) in await query("info", _LACKING_RIGHTS, _TABLES)]:
        findings.append(Finding("FAIL", "rights", f"this user lacks some on {', '.join(lacking)}", _GRANT))
    else:
        findings.append(Finding("ok", "rights", "it reads and writes every table"))
    if (standbys := settings["synchronous_standby_names"]) and settings["synchronous_commit"] not in ("off", "local"):
        findings.append(Finding("ok", "standbys", f"each write waits for {standbys}"))
    elif await query("info", "SELECT FROM pg_stat_replication"):
        fix = "Set synchronous_standby_names, and synchronous_commit = on."
        findings.append(Finding("warn", "standbys", "writes do not wait for them, so a failover loses the latest", fix))
    return findings


def _durability(settings: dict[str, str]) -> Finding:
    if settings["fsync"] == "off":
        return Finding("FAIL", "durability", "fsync is off, so a power cut can ruin the database", "Set fsync = on.")
    if settings["synchronous_commit"] == "off":
        seen = "synchronous_commit is off, so a crash loses the latest turns"
        return Finding("warn", "durability", seen, "Set synchronous_commit = on.")
    if settings["full_page_writes"] == "off":
        seen = "full_page_writes is off, so a power cut can tear pages on most file systems"
        return Finding("warn", "durability", seen, "Set full_page_writes = on.")
    return Finding("ok", "durability", "each commit is synced to disk")


def _vacuum(settings: dict[str, str]) -> Finding:
    if "off" in (settings["autovacuum"], settings["track_counts"]):
        seen = "autovacuum is off, so what is deleted or expires keeps its room"
        return Finding("warn", "vacuum", seen, "Set autovacuum = on and track_counts = on.")
    return Finding("ok", "vacuum", "automatic")
