"""Prints the tutorial's data: made-up customer messages, each with its order number."""

import csv
import random
import sys

ORDER = ["Order {} has not arrived.", "Please cancel order {}.", "My order {} came damaged."]
OTHER = ["I live in flat {}.", "Call me on extension {}.", "I paid {} dollars."]

rng = random.Random(0)
writer = csv.writer(sys.stdout, lineterminator="\n")
writer.writerow(["message", "order"])
for order in rng.sample(range(100, 1000), 400):
    other = rng.choice([number for number in range(100, 1000) if number != order])
    sentences = [rng.choice(ORDER).format(order), rng.choice(OTHER).format(other)]
    rng.shuffle(sentences)
    writer.writerow([" ".join(sentences), order])
