"""The tutorial's reward: a finished reply that names the order number and no other number."""

import re


def score(response: str, problem: dict) -> dict:
    found = re.findall(r"\d+", response) == [problem["order"]]
    correct = found and not problem["truncated"]
    return {"accuracy": float(correct), "found": float(found), "correct": correct}
