"""The scheduling policy, on a simulated clock."""
