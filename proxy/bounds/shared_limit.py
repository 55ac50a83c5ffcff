"""A limit that tenants share, and that none of them can use up."""

from collections.abc import Callable

from proxy.settings import LiveSettings, Settings

_SHARE = 7
"""A tenant may hold this many times what it leaves free."""


class SharedLimit:
    """Counts what each tenant holds of one capacity, such as places in a queue or bytes of memory.

    The rule is a dynamic threshold, as in a network switch's buffer. A tenant that is alone gets seven eighths, the
    next one seven eighths of the rest, and so on, so that there is always room for one that holds nothing. A gateway
    whose settings name a single tenant has nobody to keep room for.
    """

    def __init__(
        self, settings: LiveSettings, capacity: Callable[[Settings], int], *, named_only: bool = False
    ) -> None:
        """With `named_only`, room is kept only where the settings name tenants, and not for any credential."""
        self.used = 0
        self._held: dict[str, int] = {}

        def load(current: Settings) -> None:
            self.capacity = capacity(current)
            named = len(current.tenants())
            self._is_shared = named > 1 or not (named or named_only)

        settings.subscribe(load)

    @property
    def most_for_one(self) -> int:
        """What a tenant can hold while no other holds anything."""
        return self.capacity * _SHARE // (_SHARE + 1) if self._is_shared else self.capacity

    def held_by(self, tenant: str) -> int:
        return self._held.get(tenant, 0)

    def is_full(self, amount: int = 1) -> bool:
        """Whether there is no room for `amount` more, whoever asks."""
        return self.used + amount > self.capacity

    def has_room(self, tenant: str, amount: int = 1) -> bool:
        """Whether `amount` more fits, both in the capacity and in the tenant's share of it."""
        left, held = self.capacity - self.used - amount, self._held.get(tenant)
        return left >= 0 and not (held and self._is_shared and held + amount > _SHARE * left)

    def add(self, tenant: str, amount: int = 1) -> None:
        """Counts `amount` as the tenant's, whether or not there is room. A negative amount gives back."""
        self.used += amount
        if held := self._held.pop(tenant, 0) + amount:
            self._held[tenant] = held
