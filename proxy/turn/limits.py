"""All that work is held to: the worker's room, and each tenant's keys, turns and budgets."""

from proxy.settings import LiveSettings, Settings, TenantSettings
from proxy.store.presence import BEAT_SECONDS
from proxy.store.store import Store
from proxy.tasks import TaskPool
from proxy.turn.budgets import Budgets
from proxy.turn.in_flight import InFlight
from proxy.turn.tenant_turns import TenantTurns
from proxy.turn.usage_counter import FLUSH_SECONDS, UsageCounter
from proxy.wire.caller import Caller, key_digest
from proxy.wire.errors import unauthorized


class Limits:
    """The limits of one worker. Work meets them through its ticket."""

    def __init__(self, settings: LiveSettings, store: Store, tasks: TaskPool) -> None:
        self.in_flight = InFlight(settings)
        self.tenant_turns = TenantTurns(store, tasks, settings)
        self.usage = UsageCounter(store.backend)
        self.budgets = Budgets(store.backend, tasks)
        self._tasks = tasks
        settings.subscribe(self._load)

    def start(self) -> None:
        self._tasks.every(BEAT_SECONDS, self.tenant_turns.reconcile)
        self._tasks.every(FLUSH_SECONDS, self.usage.flush)

    async def aclose(self) -> None:
        """Stores what has been counted."""
        await self.budgets.aclose()
        await self.usage.aclose()

    def _load(self, settings: Settings) -> None:
        self._tenants = settings.tenants()

    def current_policy(self, caller: Caller) -> TenantSettings | None:
        """The policy of a caller that was admitted earlier. Raises if its key would now be refused."""
        if not (caller.name or self._tenants):
            return None
        policy = self._tenants.get(caller.name)
        keys = {key_digest(key.encode()) for key in policy.keys} if policy else set()
        # A turn that an earlier release queued has no record of its key.
        if not keys or (caller.key_digests and keys.isdisjoint(caller.key_digests)):
            raise unauthorized("The API key was withdrawn while this response was queued.")
        return policy
