"""`python -m rollstitch` is the `rollstitch` command."""

from rollstitch.cli import main

main()
