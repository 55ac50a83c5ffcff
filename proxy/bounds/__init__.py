"""What a worker's tenants have to share: its memory, its cache, and the rule that keeps room for each of them."""
