"""The command line of `migrate`, and what it prints."""

import asyncio
import os
import sys
from contextlib import aclosing

from proxy.cli.flags import Parser
from proxy.cli.migrate.ledger import Refusal
from proxy.cli.migrate.mirror import Mirror, Progress
from proxy.settings import MIB, SettingsError, load_settings
from proxy.store.backend import Backend, StoreError
from proxy.store.sqlite_backend import database_path
from proxy.store.store import describe, open_backend

_TARGET_VARIABLE = "RG_MIGRATE_TO"
_REPORT_SECONDS = 2.0


def main(words: list[str]) -> int:
    """Returns the exit code: 0 only if the target was found to hold just what the source does."""
    flags = Parser(
        prog="responses-gateway migrate",
        description="Copies all that one store holds to an empty one, of any kind. Run it again after a break, or "
        "after the source has changed: it then makes only the difference.",
        allow_abbrev=False,
    )
    flags.add_argument("--from", "--store", dest="store", metavar="URL", help="the source (default: the gateway's own)")
    flags.add_argument("--to", metavar="URL", default=os.environ.get(_TARGET_VARIABLE), help=f"or {_TARGET_VARIABLE}")
    given = flags.parse_args(words)
    if not given.to:
        flags.error("name the target with --to")
    source, target = _store_url("--from", given.store), _store_url("--to", given.to)
    if source.startswith("sqlite:") and not database_path(source).is_file():
        raise SettingsError(f"there is no store at {describe(source)}; name the source with --from")
    try:
        asyncio.run(_migrate(source, target))
    except Refusal as refusal:
        print(f"responses-gateway: {refusal}", file=sys.stderr)
        return 1
    return 0


def _store_url(flag: str, url: str | None) -> str:
    try:
        return load_settings({} if url is None else {"store": url}).store
    except SettingsError as error:
        raise SettingsError(str(error).replace("--store", flag)) from None


async def _migrate(source_url: str, target_url: str) -> None:
    async with aclosing(open_backend(source_url)) as source, aclosing(open_backend(target_url)) as target:
        print(f"From {describe(source_url)} to {describe(target_url)}", file=sys.stderr)
        mirror = Mirror(source, target)
        reporting = asyncio.create_task(_keep_reporting(mirror))
        try:
            copied = await mirror.run()
        except StoreError as error:
            problem = (
                "the target is full" if error.code == "store_full" else f"{await _which_is_away(source, target)} failed"
            )
            raise Refusal(f"{problem}: {error.cause.rstrip('.')}. Run this again to go on.") from None
        finally:
            reporting.cancel()
    print(f"Done: {_summary(copied)}. The target holds what the source does.")


async def _which_is_away(source: Backend, target: Backend) -> str:
    for name, store in {"the source": source, "the target": target}.items():
        try:
            await store.count_leases()
        except StoreError:
            return name
    return "a store"


async def _keep_reporting(mirror: Mirror) -> None:
    while True:
        await asyncio.sleep(_REPORT_SECONDS)
        print(f"{mirror.progress.stage}: {_summary(mirror.progress)}", file=sys.stderr, flush=True)


def _summary(progress: Progress) -> str:
    return f"{progress.read:,} keys read, {progress.changes:,} changes made, {progress.written / MIB:,.1f} MiB written"
