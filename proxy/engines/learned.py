"""What the gateway has found out about one engine by using it."""

from typing import Any

from cachetools import LRUCache, TTLCache

LEARNED_SECONDS = 900
"""Nothing is believed for longer, since an engine can be replaced between two probes."""
_MOST_ENTRIES = 2048


class Learned:
    """It is all dropped when the engine goes away, or its models change."""

    def __init__(self) -> None:
        self.adaptations: TTLCache[tuple[bytes, str], dict[str, Any]] = TTLCache(_MOST_ENTRIES, LEARNED_SECONDS)
        """The value of each adaptation, by a model's digest and a tenant. The tenant "" stands for all."""
        self.takes_images: TTLCache[str, bool | None] = TTLCache(_MOST_ENTRIES, LEARNED_SECONDS)
        """Whether each model does. None if the engine does not tell."""
        self.logged: set[tuple[str, str]] = set()
        """The models and adaptations that the log has told of."""
        self.open_tags: LRUCache[bytes, tuple[str | None, float]] = LRUCache(_MOST_ENTRIES)
        """The reasoning tag that a template leaves open, and until when that is believed."""
        self.flags_until = 0.0
        """When the engine's launch flags are to be read again."""
        self.cache_size_until = 0.0
        """When the size of its cache is."""
