"""Reads what a turn follows and what it adds: chains, conversations, input items and their files."""
