"""Runs the checks, and prints what they find."""

import asyncio
from urllib.parse import unquote

from proxy.cli.check.engine import check_engine
from proxy.cli.check.findings import Finding, Section, summary, table
from proxy.cli.check.store import check_store
from proxy.engines.fleet import Fleet
from proxy.observe.logs import log
from proxy.settings import LiveSettings, Settings
from proxy.wire.caller import Caller


def check(settings: Settings) -> int:
    """Returns the exit code: 1 if anything failed. Advice is no failure."""
    log.disabled = True  # The table says all that the log would.
    findings = asyncio.run(_check_all(settings))
    print(summary(findings))
    return int(any(finding.verdict == "FAIL" for finding in findings))


async def _check_all(settings: Settings) -> list[Finding]:
    findings: list[Finding] = []

    def show(section: Section) -> None:
        findings.extend(section.findings)
        print(*table(section, _secrets(settings)), sep="\n", end="\n\n", flush=True)

    fleet = Fleet(LiveSettings(settings))
    try:
        fleet.start()
        show(await check_store(settings))
        await fleet.refresh(Caller(""))
        for trial in [asyncio.create_task(check_engine(engine, settings)) for engine in fleet.engines]:
            show(await trial)
        if routing := [*_pools(fleet), *_aliases(fleet)]:
            show(Section("Routing", routing))
    finally:
        await fleet.aclose()
    return findings


def _pools(fleet: Fleet) -> list[Finding]:
    findings = []
    for url in (engine.url for engine in fleet.settings.engines() if engine.url.startswith("dns+")):
        members = [engine.name for engine in fleet.engines if engine.settings.url == url]
        url = url.partition("?")[0]  # A query may hold a key.
        if members:
            findings.append(Finding("ok", "DNS pool", f"{url} is {', '.join(members)}"))
        else:
            fix = "Correct the name. A headless Kubernetes Service resolves only once one of its pods is ready."
            findings.append(Finding("FAIL", "DNS pool", f"{url} does not resolve", fix))
    return findings


def _aliases(fleet: Fleet) -> list[Finding]:
    served = fleet.models()
    return [
        Finding("warn", "alias", f"{pattern} stands for {model}, which no engine lists", "Correct --alias.")
        for pattern, model in fleet.settings.aliases().items()
        if served and not fleet.engines_for(model)
    ]


def _secrets(settings: Settings) -> list[str]:
    """What the check sends to servers, which might quote it back. Hiding a word or less would only garble the table."""
    password = settings.store.partition("://")[2].rpartition("@")[0].partition(":")[2]
    secrets = (password, unquote(password), *(engine.api_key for engine in settings.engines()))
    return [secret for secret in secrets if secret and len(secret) > 5]
