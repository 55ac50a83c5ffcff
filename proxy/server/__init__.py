"""Runs the gateway under uvicorn: its workers, its drain on a signal, and its bounds on slow clients."""
