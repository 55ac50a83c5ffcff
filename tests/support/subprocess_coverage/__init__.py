"""Keeps the coverage of gateways that are killed at the end of a test.

coverage.py measures every Python subprocess, but writes its data only when the process exits, and SIGKILL gives it no
time. A graceful stop would wait for the work that tests leave in flight. So each process of a gateway is asked to save
just before the kill. `sitecustomize.py` beside this file is the other half of that exchange.
"""

import fcntl
import os
import time
from pathlib import Path

_PATIENCE = 30


class CoverageSaver:
    """Makes every process that was started with `env` save its coverage. It does nothing in an unmeasured run."""

    def __init__(self, folder):
        self._folder, self.env = folder, {}
        if "COVERAGE_PROCESS_CONFIG" in os.environ:
            folder.mkdir(exist_ok=True)
            (folder / "save").unlink(missing_ok=True)
            (folder / "unsaved").touch()
            path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
            self.env = {"PYTHONPATH": os.pathsep.join(path), "SAVE_COVERAGE_FOLDER": str(folder)}

    def save(self):
        """Returns once each process has saved or died, since either frees its share of the lock on `unsaved`."""
        if not self.env:
            return
        (self._folder / "save").touch()
        deadline = time.monotonic() + _PATIENCE
        with (self._folder / "unsaved").open() as unsaved:
            while True:
                try:
                    return fcntl.flock(unsaved, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    assert time.monotonic() < deadline, "a gateway did not save its coverage"
                    time.sleep(0.02)
