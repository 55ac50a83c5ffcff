"""Many tool parsers send nothing until an argument is whole, so a model that writes a long file seems silent."""

from collections.abc import Callable

from proxy.engines.engine import Engine
from proxy.settings import Settings

_MOST_SILENCES = 10


def patience_for_calls(engine: Engine, settings: Settings) -> Callable[[float], float]:
    """A `Deadline.wait_longer` for a stream whose model has tools. It lasts while the engine answers its probes."""
    longest = min(_MOST_SILENCES * settings.silence_timeout, settings.answer_timeout)
    return lambda waited: min(settings.silence_timeout, longest - waited) if engine.is_alive else 0
