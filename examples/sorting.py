"""A task of your own: sort five digits."""

import random

import ramet


class Sorting(ramet.Task):
    def problems(self):
        rng = random.Random(self.config.seed)
        return [{"digits": rng.sample("0123456789", 5)} for _ in range(1000)]

    def prompt(self, problem):
        return f"Sort these digits, smallest first: {' '.join(problem['digits'])}"

    def solution(self, problem):
        return " ".join(sorted(problem["digits"]))

    def grade(self, response, problem):
        correct = response.strip() == self.solution(problem)
        return ramet.Verdict({"accuracy": float(correct)}, correct)
