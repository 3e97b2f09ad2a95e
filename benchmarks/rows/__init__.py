"""What is measured, and against which targets. Each `measure` yields rows of the table."""
