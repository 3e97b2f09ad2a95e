"""How fast and how small. Each measure yields the rows of one table."""
