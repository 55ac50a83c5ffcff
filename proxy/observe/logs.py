"""The log: one line for each thing that happens, readable on a terminal and JSON anywhere else."""

import logging
import sys
import time
import traceback
from functools import lru_cache
from typing import Any, override

from proxy.wire.codec import encode

log = logging.getLogger("responses_gateway")


class Fields:
    """A message with named values. Any formatter can print it; the JSON one keeps the values apart."""

    __slots__ = ("event", "values")

    def __init__(self, event: str, values: dict[str, Any]) -> None:
        self.event = event
        self.values = values

    @override
    def __str__(self) -> str:
        pairs = (f"{name}={_plain(value)}" for name, value in self.values.items() if value is not None)
        return " ".join((self.event, *pairs))


def _plain(value: object) -> str:
    text = str(value)
    return text if text and text.isprintable() and " " not in text else ascii(text)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._terminal = sys.stderr.isatty()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self._readable(record) if self._terminal else self._json(record))
        except (OSError, ValueError):
            self.handleError(record)

    def _readable(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        when = time.strftime("%H:%M:%S", time.localtime(record.created))
        return f"{when} {level}{record.getMessage()}\n{_frames(record)}"

    def _json(self, record: logging.LogRecord) -> str:
        line = {"time": f"{_utc(int(record.created))}.{int(record.msecs):03}Z", "level": record.levelname.lower()}
        if isinstance(record.msg, Fields):
            line |= {"message": record.msg.event, **record.msg.values}
        else:
            line["message"] = record.getMessage()
        if record.exc_info:
            line["exception"] = _frames(record)
        return encode(line).decode() + "\n"


@lru_cache(maxsize=1)
def _utc(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _frames(record: logging.LogRecord) -> str:
    """Where an exception came from, and its type. Its text could quote a prompt, so that is left out."""
    if not record.exc_info or not record.exc_info[0]:
        return ""
    return f"{''.join(traceback.format_tb(record.exc_info[2]))}{record.exc_info[0].__qualname__}\n"


def configure(level: str) -> None:
    """Sends the log to standard error. Only the command calls this: an app that embeds the gateway has its own."""
    handler = _Handler()
    # Libraries log URLs and payloads, so only the server's and the trace exporter's troubles are let through.
    logging.getLogger().addHandler(logging.NullHandler())
    for name, least in ((log.name, level.upper()), ("uvicorn.error", "WARNING"), ("opentelemetry.exporter", "ERROR")):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(least)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
