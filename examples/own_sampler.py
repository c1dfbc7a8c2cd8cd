"""A sampler of your own, which comes back sooner to problems that were only partly solved.

ramet train quickstart --curriculum.sampler examples/own_sampler.py:Frontier --out runs/frontier
"""

import random

import ramet


class Frontier(ramet.Sampler):
    def __init__(self, rows, categories, seed):
        self.seed, self.drawn, self.weights = seed, 0, [1.0] * len(rows)

    def draw(self, count):
        rng = random.Random(f"{self.seed}/{self.drawn}")  # So that a resume draws the same.
        self.drawn += count
        return rng.choices(range(len(self.weights)), self.weights, k=count)

    def observe(self, outcomes):
        for outcome in outcomes:
            partly = any(outcome.correct) and not all(outcome.correct)
            self.weights[outcome.choice] = 4.0 if partly else 0.25

    def metrics(self):
        return {"partly_solved": self.weights.count(4.0)}

    def state_dict(self):
        return {"drawn": self.drawn, "weights": self.weights}

    def load_state_dict(self, state):
        self.drawn, self.weights = state["drawn"], state["weights"]
