"""An OpenAI-compatible judge on loopback, which can also answer 429, hang and talk nonsense."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROMPT_TOKENS, COMPLETION_TOKENS = 100, 7


def tagged(body, name):
    """The texts that a request holds under this name."""
    text = body["messages"][1]["content"]
    return [m[2] for m in re.finditer(rf"(?s)<({name}(?:-R\d+)?-\w{{12}})>\n(.*?)\n</\1>", text)]


def verdict_line(scores):
    listed = ", ".join(f"R{i}={score}" for i, score in enumerate(scores, 1))
    return f"Scores: {listed}" if len(scores) > 1 else f"Score: {scores[0]}"


def fairly(body):
    """By the reference if it is asked to, and else by the number of letters."""
    responses = [text.partition("[The response was")[0] for text in tagged(body, "response")]
    if "same in meaning" in body["messages"][0]["content"]:
        scores = [int(tagged(body, "reference-answer")[0] in responses[0])]
    else:
        scores = [min(10, sum(c.isascii() and c.isalpha() for c in text)) for text in responses]
    return f"Because I say so.\n{verdict_line(scores)}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append({**body, "headers": self.headers, "at": time.monotonic()})
            reply = server.script.pop(0) if server.script else server.answer(body)
        if reply == "hang":
            server.ending.wait(30)
            return
        status, finish = 200, "stop"
        if isinstance(reply, tuple):
            reply, finish = reply
        if isinstance(reply, int):
            said = f"No: {self.headers['Authorization'].removeprefix('Bearer ')}"
            status, data = reply, json.dumps({"error": {"message": said}}).encode()
        elif isinstance(reply, bytes):
            data = reply
        else:
            choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": finish}
            usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": COMPLETION_TOKENS}
            data = json.dumps({"choices": [choice], "usage": usage}).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving_judge():
    """`script` holds the next replies: a text, a status, bytes or "hang". Then `answer` acts."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.script, server.answer = [], [], fairly
        server.lock, server.ending = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.flags = ["--task.reward", "judge", "--judge.model", "j"]
        server.flags += ["--judge.base-url", server.url]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()
