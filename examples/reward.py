"""A reward for GSM8K rows: the right number, with a little credit for getting there briefly."""

import re


def score(response: str, problem: dict) -> dict:
    gold = str(problem["answer"]).rpartition("####")[2].replace(",", "").strip()
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response.replace(",", ""))
    correct = bool(numbers) and float(numbers[-1]) == float(gold) and not problem["truncated"]
    return {
        "accuracy": float(correct),
        "brevity": 1 / (1 + problem["tokens"] / 100) if correct else 0.0,
        "correct": correct,
    }
