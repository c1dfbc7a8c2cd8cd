"""An agent that must write a short note on a record, and then answer from the note alone.

A record is four labelled digits, such as `a4 b7 c9 d1`, and a note has room for one of them. The
question is always for c, which the writer is never told. benchmarks/note_taking.py trains it.
"""

import openai

import ramet


def run(problem: dict, endpoint: ramet.Endpoint, *, shows_note: bool = True) -> float:
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:

        def ask(text: str, max_tokens: int) -> str:
            messages = [{"role": "user", "content": text}]
            completion = client.chat.completions.create(
                model=endpoint.model, messages=messages, max_tokens=max_tokens
            )
            return completion.choices[0].message.content

        note = ask(f"{problem['record']} note:", 2)
        answer = ask(f"({note if shows_note else '--'}) c=", 1)
    return float(f"c{answer}" in problem["record"].split())


def control(problem: dict, endpoint: ramet.Endpoint) -> float:
    """It writes its note too, but is not shown it."""
    return run(problem, endpoint, shows_note=False)
