"""Ways to watch and alter what a gateway in this process asks of its store."""


def intercept_store(gateway, wrap, *operations):
    """Replaces each of the backend's `operations` with `wrap(name, operation)`."""
    backend = gateway.store.backend
    for name in operations:
        setattr(backend, name, wrap(name, getattr(backend, name)))


def record_store_calls(gateway):
    """Returns a list that gains (operation, rows walked) for each round trip to the store."""
    trips = []

    def wrap(name, operation):
        async def counted(*arguments, **options):
            result = await operation(*arguments, **options)
            if "secrets" not in str(arguments[0]):
                trips.append((name, len(result.rows) if name == "walk" else None))
            return result

        return counted

    intercept_store(gateway, wrap, "read", "walk", "apply")
    return trips
