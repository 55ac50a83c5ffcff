"""Python runs this at the start of each process of a measured gateway, its workers included.

It saves from a thread, and not on a signal, since the gateway and uvicorn give signals their own meanings.
"""

import fcntl
import os
import threading
import time
from pathlib import Path

from coverage import Coverage


def _save_when_asked(coverage, folder):
    with (folder / "unsaved").open() as unsaved:
        fcntl.flock(unsaved, fcntl.LOCK_SH)
        while not (folder / "save").exists():
            time.sleep(0.05)
        coverage.save()


if (_folder := os.environ.get("SAVE_COVERAGE_FOLDER")) and (_coverage := Coverage.current()):
    threading.Thread(target=_save_when_asked, args=(_coverage, Path(_folder)), daemon=True).start()
