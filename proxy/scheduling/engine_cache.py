"""What is known of one engine's prefix cache: how many tokens it really holds, and how long it takes to fill."""

import math

_GROWTH, _SHRINKAGE, _RECOVERY = 1.1, 0.9, 0.0005
_LEAST_SCALE, _MOST_SCALE = 0.1, 8
_MEMORY = 1 / 16
"""The weight of the newest observation in a moving average."""
_MANY_MISSES, _FEW_MISSES = 0.25, 0.02
"""Some misses have other causes, such as a chat template that rewrites earlier turns."""
_SETTLING_SECONDS = 30
"""Threads go on missing for a while after the room has shrunk, and all miss once after a restart."""


class EngineCache:
    """An engine's nominal cache size, corrected by its hits. Offloading adds to it, and hybrid models get less."""

    def __init__(self, nominal: int) -> None:
        self.nominal = nominal
        self._scale = 1.0
        self._misses = 0.0
        self._shrunk_at = -math.inf
        self._prefill_tokens = self._prefill_seconds = 0.0

    @property
    def tokens(self) -> float:
        return self.nominal * self._scale

    @property
    def prefill_rate(self) -> float:
        """Tokens a second, or infinity until a prefill has been timed."""
        return self._prefill_tokens / self._prefill_seconds if self._prefill_seconds else math.inf

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill_tokens += _MEMORY * (tokens - self._prefill_tokens)
        self._prefill_seconds += _MEMORY * (seconds - self._prefill_seconds)

    def note_lookup(self, depth: int, now: float, *, hit: bool) -> None:
        """Learns from a prompt that a cache of `depth` tokens or more would still have had."""
        if depth > self.tokens:
            if hit:
                self._scale = min(self._scale * _GROWTH, depth / self.nominal, _MOST_SCALE)
        elif depth > self.tokens / 4:  # In a cache that is nearly empty, a miss is not for want of room.
            self._misses += _MEMORY * ((not hit) - self._misses)
            if self._misses > _MANY_MISSES and now - self._shrunk_at > _SETTLING_SECONDS:
                self._scale = max(self._scale * _SHRINKAGE, _LEAST_SCALE)
                self._misses, self._shrunk_at = 0, now
            elif self._misses < _FEW_MISSES and self._scale < 1:
                self._scale = min(self._scale + _RECOVERY, 1)
