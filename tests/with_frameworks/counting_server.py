"""A real OpenEnv server, which pays for each letter of two replies. Its argument is its port."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Counting(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    left = 0

    def reset(self, seed=None, **kwargs):
        self.left = 2
        return Heard(text=f"Game {seed % 10}", metadata={"secret": 1})

    def step(self, action, **kwargs):
        self.left -= 1
        letters = sum(c.isascii() and c.isalpha() for c in action.message)
        return Heard(text=f"{self.left} left", reward=letters, done=not self.left)

    @property
    def state(self):
        return State(step_count=2 - self.left)


app = create_fastapi_app(Counting, Say, Heard, max_concurrent_envs=3)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
