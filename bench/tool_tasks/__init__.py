"""How many tool tasks a real model completes on an engine with no tool parser, directly and through the gateway."""
