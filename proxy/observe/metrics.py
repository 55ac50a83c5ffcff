"""Prometheus metrics. Every label value comes from the settings or from an engine, never from a caller."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.process_collector import ProcessCollector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
OTHER = "other"

# A registry of our own, so that an app which hosts the middleware keeps its metrics to itself.
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_BRIEF = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_LONG = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"rg_{name}", meaning, labels, registry=REGISTRY)


def _seconds(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(f"rg_{name}_seconds", meaning, labels, buckets=buckets, registry=REGISTRY)


def _total(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"rg_{name}", meaning, labels, multiprocess_mode="livesum", registry=REGISTRY)


def _latest(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"rg_{name}", meaning, labels, multiprocess_mode="livemostrecent", registry=REGISTRY)


def _largest(name: str, meaning: str, *labels: str) -> Gauge:
    """For what workers share through the store, of which an idle one knows less."""
    return Gauge(f"rg_{name}", meaning, labels, multiprocess_mode="livemax", registry=REGISTRY)


# Looking a child up by its labels costs more than updating it, hence `cache`.
turns = cache(_counter("turns_total", "Turns that ended", "model", "status", "transport").labels)
tokens = cache(_counter("tokens_total", "Tokens: input, output or cached", "model", "tenant", "kind").labels)
repairs = cache(_counter("repairs_total", "Slips of a model that were mended or asked again", "model", "kind").labels)
first_token = cache(
    _seconds("time_to_first_token", "From a streamed request to its first token", _LONG, "model").labels
)
between_tokens = cache(_seconds("time_between_tokens", "A streamed turn's mean gap", _BRIEF, "model").labels)
turn_duration = cache(_seconds("turn_duration", "From a request to its end", _LONG, "model").labels)
added_latency = _seconds("added_latency", "A turn's time before it reaches an engine and after it leaves one", _BRIEF)

_engine_up = _latest("engine_up", "1 while the engine takes requests", "engine")
_engine_load = _total("engine_load", "Requests that the engine is serving", "engine")
_engine_retries = _counter("engine_retries_total", "Requests moved away from the engine", "engine")
_engine_requests = _counter("engine_requests_total", "Requests sent, by affinity: hit or miss", "engine", "affinity")
engine_up, engine_retries = _engine_up.labels, _engine_retries.labels
engine_load, engine_requests = cache(_engine_load.labels), cache(_engine_requests.labels)

_engine_threads = _largest("engine_threads", "Threads that hold room on the engine", "engine")
_engine_held = _largest("engine_held_tokens", "The room that those threads hold", "engine")
_engine_cache = _largest("engine_cache_tokens", "The engine's cache, corrected by its hits; 0 if unknown", "engine")
engine_threads, engine_held_tokens, engine_cache_tokens = (
    _engine_threads.labels,
    _engine_held.labels,
    _engine_cache.labels,
)
_ENGINE_ROOM = (_engine_threads, _engine_held, _engine_cache)
engines_wanted = _largest("engines_wanted", "How many engines would hold all the model's threads", "model").labels
waiting_turns = cache(_total("waiting_turns", "Turns that are waiting for room on an engine", "model").labels)
wait = cache(_seconds("wait", "The wait for room of each turn that had one", _LONG, "model", "tenant").labels)
recomputed_tokens = cache(_counter("recomputed_tokens_total", "Prompt tokens that were computed again", "model").labels)

store_latency = cache(_seconds("store", "Time of one store operation", _BRIEF, "operation").labels)
store_errors = _counter("store_errors_total", "Store operations that failed")
store_up = _latest("store_up", "1 while the store answers")
store_used = _latest("store_used_bytes", "Redis's memory in use, or the SQLite file's size")
store_capacity = _latest("store_capacity_bytes", "Redis's maxmemory (0 for none), or the most the file can grow to")

background_turns = cache(_total("background_turns", "Background turns: queued or running", "state").labels)
memory_reserved = _total("memory_reserved_bytes", "Memory that requests have reserved, as of the last two seconds")
tasks = _total("tasks", "Tasks on the event loop, as of the last two seconds")
settings_ok = _latest("settings_ok", "0 while the settings file on disk is one that was refused")


def forget_engine(name: str) -> None:
    """Removes the series of an engine that has left the fleet, so that it does not look down.

    The files that several workers share cannot drop a series, so there it is set to NaN.
    """
    if SHARED_FOLDER in os.environ:
        _engine_up.labels(name).set(float("nan"))
        for gauge in _ENGINE_ROOM:
            gauge.labels(name).set(0)
    else:
        for metric in (_engine_up, _engine_load, _engine_retries, _engine_requests, *_ENGINE_ROOM):
            metric.remove_by_labels({"engine": name})
        engine_load.cache_clear()
        engine_requests.cache_clear()


def forget_dead_workers(folder: Path) -> None:
    """Clears the gauges that crashed workers have left in the shared folder."""
    if os.name != "posix":  # There, signal 0 would end the process.
        return
    for pid in {int(file.stem.rpartition("_")[2]) for file in folder.glob("gauge_live*.db")}:
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            with suppress(FileNotFoundError):
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]


def render() -> bytes:
    if SHARED_FOLDER not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
