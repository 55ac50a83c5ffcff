"""Finds PostgreSQL's programs. Run as a program, it first installs them into .cache/ on a machine that has none."""

import asyncio
import shutil
import sys
from pathlib import Path

_PREFIX = Path(__file__).parents[2] / ".cache" / "postgres"


def _find():
    return shutil.which("postgres") or shutil.which("postgres", path=_PREFIX / "bin")


def postgres_programs():
    """The folder that has `postgres`, `initdb` and the rest."""
    program = _find()
    assert program, "There is no postgres on the PATH. `make test` fetches one."
    return Path(program).resolve().parent


async def _install():
    import rattler

    packages = await rattler.solve(
        ["conda-forge"], ["postgresql 18.*"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, _PREFIX, show_progress=False)


if __name__ == "__main__" and not _find():
    print(f"There is no postgres on the PATH: fetching conda-forge's into {_PREFIX}")
    try:
        asyncio.run(_install())
    except Exception as error:
        sys.exit(f"The tests need a real PostgreSQL, and none could be fetched ({error}). Put one on the PATH.")
