"""What the gateway keeps, and the rules for keeping it, over Redis, PostgreSQL or SQLite."""
