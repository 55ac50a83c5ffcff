"""Models that slip, with no server."""
