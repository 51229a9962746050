"""The game of examples/guess as an OpenEnv server, which covey starts and stops."""

import random
import re

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    text: str


class Clue(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None) -> Clue:
        self.secret, self.tries = random.Random(seed).randrange(101, 1000), 0
        return Clue(text="Guess my number. Reply with three digits only.")

    def step(self, action: Guess) -> Clue:
        self.tries += 1
        found = re.search(r"[0-9]+", action.text)
        miss = abs(int(found[0]) - self.secret) if found else 1000
        return Clue(
            text=f"No. My number comes right after {self.secret - 1}. What is it?",
            reward=1.0 if miss == 0 else 0.3 if miss < 10 else 0.05 if found else 0.0,
            done=miss == 0 or self.tries == 2,
        )

    @property
    def state(self) -> State:
        return State(step_count=self.tries)


app = create_app(Game, Guess, Clue, max_concurrent_envs=64)
