"""What several test files share: tiny models, independent answers and stand-ins for servers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]  # of the repository
