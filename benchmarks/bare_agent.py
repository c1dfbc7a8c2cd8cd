"""The game of examples/agents/guess.py on a bare HTTP connection, to show ramet's own cost."""

import json
import random
import re
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit


def run(problem, endpoint) -> float:
    secret = random.Random(endpoint.seed).randint(1, 16)
    messages = [
        {"role": "user", "content": "Guess my number from 1 to 16. Reply with one number.\n"}
    ]
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    with closing(HTTPConnection(urlsplit(endpoint.base_url).netloc)) as connection:
        for _ in range(4):
            body = json.dumps({"messages": messages}).encode()
            connection.request("POST", "/v1/chat/completions", body, headers)
            reply = json.load(connection.getresponse())["choices"][0]["message"]["content"]
            numbers = [*map(int, re.findall(r"[0-9]+", reply))]
            if numbers == [secret]:
                return 1.0
            if len(numbers) != 1:
                hint = "Give one number."
            else:
                hint = "Higher." if secret > numbers[0] else "Lower."
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": hint}]
    return 0.0
