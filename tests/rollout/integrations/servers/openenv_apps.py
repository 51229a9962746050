"""Two OpenEnv servers: one whose actions have several fields, and one whose actions are tool calls."""

import os
import subprocess
import time

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    x: int
    y: int


class Board(Observation):
    text: str
    size: int


class Grid(Environment):
    state = State()

    def reset(self, seed=None, size=3):
        self.size = size
        return Board(text=f"seed {seed}", size=size, metadata={"secret": "hidden"})

    def step(self, action):
        if action.x == 99:
            time.sleep(1000)
        if action.x < 0:
            print("out of luck", flush=True)
            subprocess.Popen(["sleep", "9191"])
            os._exit(3)
        return Board(text="moved", size=self.size, reward=action.x, done=action.y == 1)


class Shop(MCPEnvironment):
    state = State()

    def __init__(self):
        super().__init__(server := FastMCP("shop"))

        @server.tool
        def buy(number: int) -> str:
            """Buys some."""
            return f"bought {number}"

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        return Observation()

    async def step_async(self, action, **keys):
        observation = await super().step_async(action, **keys)
        if isinstance(action, CallToolAction) and type(number := action.arguments.get("number")) is int:
            observation.reward, observation.done = number, number > 5
        return observation


grid = create_app(Grid, Move, Board)
shop = create_app(Shop, CallToolAction, CallToolObservation)
