"""What an operator does with the store: list, count, export and erase."""
