"""Chains, conversations, replays, references, listings, files and their caches."""
