import asyncio
import os
import traceback

import pytest
from pydantic import ValidationError

pytest.register_assert_rewrite("tests.fuzz.promises")

from tests.fuzz.corpus import Corpus  # noqa: E402
from tests.fuzz.engine import RawEngine  # noqa: E402
from tests.fuzz.mutation import Mutator  # noqa: E402
from tests.support.client import KEY, client_of  # noqa: E402
from tests.support.processes import GatewayServer  # noqa: E402

SEED = os.environ.get("FUZZ_SEED", "1")
SCALE = float(os.environ.get("FUZZ_SCALE", "1"))
ONLY_CASE = os.environ.get("FUZZ_CASE")
HANG_SECONDS = 30


@pytest.fixture(scope="package")
def shared_raw_engine():
    """The engine behind the fuzzed gateway. Tests ask for `raw_engine`, which resets it."""
    with RawEngine() as engine:
        yield engine


@pytest.fixture(scope="package")
def fuzzed_server(shared_raw_engine, shared_redis, tmp_path_factory):
    """The gateway process that the fuzz tests share."""
    flags = ("--upstream", shared_raw_engine.url, "--store", shared_redis.url, "--api-key", f"fuzz:{KEY}")
    flags += ("--mcp-allow", f"{shared_raw_engine.url}/mcp")
    with GatewayServer(tmp_path_factory.mktemp("fuzz"), *flags, "--log-level", "warning") as server:
        yield server


@pytest.fixture
def raw_engine(shared_raw_engine):
    """The fuzzed gateway's engine, which can be made to send any bytes."""
    shared_raw_engine.reset()
    return shared_raw_engine


@pytest.fixture
async def fuzzed_gateway(raw_engine, fuzzed_server):
    """A client of the fuzzed gateway, whose `server` is the process."""
    async with client_of(fuzzed_server) as client:
        yield client


@pytest.fixture
async def corpus(raw_engine, fuzzed_gateway):
    """The valid requests that are mutated, with the stored objects that they refer to."""
    return await Corpus(raw_engine.url).stock(fuzzed_gateway)


@pytest.fixture
def run_fuzz_cases(raw_engine):
    """Runs `case(rng, shown)` for `count` seeds, and reports the shortest input for each way of failing.

    A case adds its input to `shown`. It fails if it raises, hangs, or makes the gateway log an error.
    """

    async def run(gateway, count, case):
        failures = {}
        with (gateway.server.folder / f"{gateway.server.port}.log").open() as log:
            log.read()
            for number in [ONLY_CASE] if ONLY_CASE else range(round(count * SCALE)):
                shown, kind, details = [], None, ""
                try:
                    async with asyncio.timeout(HANG_SECONDS):
                        await case(Mutator(f"{SEED}/{number}"), shown)
                except Exception as error:
                    kind, details = _kind_of(error), _details_of(error)
                for logged in [line for line in log.readlines() if '"level":"error"' in line][:1]:
                    kind, details = logged.partition('"level"')[2][-120:].strip(), logged[-900:]
                if kind:
                    report = f"FUZZ_SEED={SEED} FUZZ_CASE={number}: {kind}\n{details}\nsent: {shown!r:.2000}"
                    failures.setdefault(kind, []).append(report)
                raw_engine.reset()
        if failures:
            reports = (f"[{len(reports)} like this] {min(reports, key=len)}" for reports in failures.values())
            pytest.fail("\n\n".join(reports), pytrace=False)

    return run


def _kind_of(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/site-packages/" not in frame.filename]
    return f"{type(error).__name__} at " + " > ".join(f"{frame.name}:{frame.lineno}" for frame in frames[1:])


def _details_of(error):
    """A union of events fails once for each member, and the longest place is in the one that was meant."""
    found = max(error.errors(), key=lambda each: len(each["loc"])) if isinstance(error, ValidationError) else error
    return f"{found!r:.600}"
