"""A guessing game. The number is one of hundreds, so it can only be found by reading the clue."""

import re


class Guess:
    def reset(self, secret: str) -> str:
        self.secret, self.tries = int(secret), 0
        return "Guess my number. Reply with three digits only."

    def step(self, action: str) -> tuple[str, float, bool]:
        self.tries += 1
        found = re.search(r"[0-9]+", action)
        miss = abs(int(found[0]) - self.secret) if found else 1000
        # A near miss earns something, or so small a model would hardly ever be rewarded at first.
        reward = 1.0 if miss == 0 else 0.3 if miss < 10 else 0.05 if found else 0.0
        clue = f"No. My number comes right after {self.secret - 1}. What is it?"
        return clue, reward, miss == 0 or self.tries == 2
