"""Ways to watch and alter what a gateway in this process asks of its store."""


def intercept(gateway, wrap, *operations):
    backend = gateway.store.backend
    for name in operations:
        setattr(backend, name, wrap(name, getattr(backend, name)))


def record_trips(gateway):
    trips = []

    def wrap(name, operation):
        async def counted(*arguments):
            result = await operation(*arguments)
            if "secrets" not in str(arguments[0]):
                trips.append((name, len(result.rows) if name == "walk" else None))
            return result

        return counted

    intercept(gateway, wrap, "read", "walk", "apply")
    return trips
