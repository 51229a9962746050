"""A guessing game. The number is one of hundreds, so it can only be found by reading the clue."""

import re


class Guess:
    def reset(self, secret: str) -> str:
        self.secret, self.tries = int(secret), 0
        return "Guess my number. Reply with three digits only."

    def step(self, action: str) -> tuple[str, float, bool]:
        self.tries += 1
        guess = re.search(r"[0-9]+", action)
        is_right = guess is not None and guess[0] == str(self.secret)
        clue = f"No. Which number is between {self.secret - 1} and {self.secret + 1}?"
        return clue, float(is_right), is_right or self.tries == 2
