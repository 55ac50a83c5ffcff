"""The operator's view of one worker's store."""

from proxy.settings import LiveSettings
from proxy.turn.resources import TurnResources


class Admin:
    """What the admin routes work through."""

    def __init__(self, resources: TurnResources, settings: LiveSettings) -> None:
        self._resources = resources
        self._settings = settings

    def start(self) -> None:
        """Starts its recurring work."""
