"""The gateway under uvicorn: its HTTP protocol, signals, draining and slow clients."""
