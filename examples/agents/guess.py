"""The guessing game of the recipe `guess`, as an ordinary agent on OpenAI's client.

ramet train guess --task.environment "" --task.agent examples/agents/guess.py:run \
    --warmstart.steps 0 --out runs/guess-agent
"""

import random
import re

import openai

import ramet


async def run(problem: dict, endpoint: ramet.Endpoint) -> float:
    secret = random.Random(endpoint.seed).randint(1, 16)
    messages = [
        {"role": "user", "content": "Guess my number from 1 to 16. Reply with one number.\n"}
    ]
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(4):
            completion = await client.chat.completions.create(
                model=endpoint.model, messages=messages
            )
            reply = completion.choices[0].message.content
            numbers = [*map(int, re.findall(r"[0-9]+", reply))]
            if numbers == [secret]:
                return 1.0
            if len(numbers) != 1:
                hint = "Give one number."
            else:
                hint = "Higher." if secret > numbers[0] else "Lower."
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": hint}]
    return 0.0
