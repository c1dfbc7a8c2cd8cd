"""An OpenEnv server, as a stand-in on loopback. `make test-frameworks` plays a real one."""

import json
import socket
import threading
from contextlib import suppress

import pytest
from helpers.episodes import play, save_with_template
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

import ramet

MOVE = {"properties": {"move": {"type": "integer"}, "metadata": {}}, "required": ["move"]}


@pytest.fixture
def url():
    """It has one session at a time, as OpenEnv does by default, and pays each move's number."""
    free = threading.Lock()

    def answer(message):
        data = message.get("data", {})
        if message["type"] == "step" and not isinstance(data.get("move"), int):
            return "error", {"code": "VALIDATION_ERROR", "errors": ["no move"]}
        if data.get("move") == -1:
            return "error", {"code": "EXECUTION_ERROR", "message": "it broke"}
        observation = {"board": data.get("question", "next"), "metadata": {"secret": 1}}
        move = data.get("move")
        return "observation", {"observation": observation, "reward": move, "done": move == 9}

    def session(link):
        with suppress(ConnectionClosed):
            if not free.acquire(blocking=False):
                link.send(json.dumps({"type": "error", "data": {"code": "CAPACITY_REACHED"}}))
                return
            try:
                for message in link:
                    kind, data = answer(json.loads(message))
                    link.send(json.dumps({"type": kind, "data": data}))
            finally:
                free.release()

    def schema(link, request):
        return (
            link.respond(200, json.dumps({"action": MOVE})) if request.path == "/schema" else None
        )

    with serve(session, "127.0.0.1", 0, process_request=schema) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"openenv:http://127.0.0.1:{server.socket.getsockname()[1]}"


def test_episodes_take_turns_at_the_server_and_a_bad_action_costs_a_turn(model, url):
    replies = [
        ["pass", '{"mve": 1}', 'So: {"move": 2}', '{"move": 9}'],
        ['{"move": -1}'],
        ['{"move": 9}'],
    ]
    settings = {"task.environment": url, "rollout.samples": 3, "task.options.instruction": "Play."}
    [group], _, _ = play(model, lambda episode, turn: replies[episode][turn], settings)
    long, broken, short = group.rollouts
    opening, *observations = (m["content"] for m in long.trajectory.messages if m["role"] == "user")
    assert opening.startswith("Play.\n\nReply with one JSON object")
    assert opening.endswith("\n\nWell?")
    assert "metadata" not in opening
    assert observations == [
        "That is not a JSON object.",
        'That action is not valid: ["no move"]',
        "next",
    ]
    assert (long.reward, short.reward) == (11, 9)
    assert "it broke" in broken.failure


def test_a_server_that_is_not_there_is_refused(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        spec = f"openenv:http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ramet.UsageError, match="No OpenEnv server answers"):
            ramet.train({"task.environment": spec, "out": tmp_path})


@pytest.fixture
def model(tmp_path):
    return save_with_template(tmp_path, "qwen2_5")
