"""Reads what a model meant when it slipped. It mends only what has one reading, and says when there is none."""
