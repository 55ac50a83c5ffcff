"""The types that travel between client, gateway and engine, with their ids, errors and JSON codec."""
