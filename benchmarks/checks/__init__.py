"""What must hold under crashes, races and crowds. Each measure yields the rows of one table."""
