"""Runs the command as `python -m covey`."""

from covey.cli.main import main

if __name__ == "__main__":
    main()
