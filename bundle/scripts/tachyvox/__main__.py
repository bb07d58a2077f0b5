"""Runs the command line, as `python -m tachyvox`."""

from tachyvox.cli import main

if __name__ == "__main__":
    main()
