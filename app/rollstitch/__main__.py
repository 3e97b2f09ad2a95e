"""`python -m rollstitch` is the `rollstitch` command."""

from rollstitch.cli import main

if __name__ == "__main__":  # a worker process imports this too
    main()
