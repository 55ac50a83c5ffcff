"""A process that can be killed and stalled."""

import asyncio
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import Server


@dataclass
class Part:
    name: str
    server: Server
    starts: int = 1
    alive: bool = True
    well: bool = True
    """It is neither killed nor stalled, nor about to be."""
    earlier_peak: int = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server.port}"

    def peak_memory(self) -> int:
        """The most bytes that it has held, in any of its lives."""
        if self.server.process.poll() is not None:
            return self.earlier_peak
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.server.process.pid}/status").read_text())
        return max(self.earlier_peak, int(peak[1]) * 1024 if peak else 0)

    async def kill(self, seconds: float) -> None:
        self.alive, self.earlier_peak = False, self.peak_memory()
        self.server.kill()
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self.server.start)
        self.starts, self.alive = self.starts + 1, True

    async def stall(self, seconds: float) -> None:
        self.server.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self.server.process.send_signal(signal.SIGCONT)
