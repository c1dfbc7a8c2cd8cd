"""Agents on OpenAI's own client, against an engine that says what it is told to."""

import asyncio
import json
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import openai
import pytest
from helpers.episodes import Scripted, play, save_with_template

from ramet.endpoint import server

USER = {"role": "user", "content": "Well?"}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "strict": True,
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {}}},
    },
}
CALL = '<tool_call>\n{"name": "add",   "arguments": {"a": 1, "b": "x"}}\n</tool_call>'


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_with_template(tmp_path_factory.mktemp("qwen"), "qwen2_5")


@pytest.fixture
def episode(qwen):
    """Plays one episode of `agent(create)`, and gives its rollout and what the engine read."""

    def run(agent, replies=("Yes.",), model=qwen, **settings):
        def player(problem, endpoint):
            run.endpoint = endpoint
            with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as run.client:

                def create(*messages, **options):
                    chat = run.client.chat.completions
                    return chat.create(model="any", messages=messages or [USER], **options)

                return agent(create) or 1

        named = {key.replace("__", "."): value for key, value in settings.items()}
        named = {"task.agent": player, "rollout.samples": 1, **named}
        [group], turns, run.chat = play(model, lambda _, turn: replies[turn % len(replies)], named)
        [rollout] = group.rollouts
        assert rollout.failure is None, rollout.failure
        return rollout, turns.get(0, [])

    return run


def assert_trained_as_sampled(rollout, turns):
    """Each trained token stands after the very tokens that the engine had read."""
    example = rollout.trajectory.example()
    contexts = [s.tokens[: source + 1] for s in example.sequences() for source in s.sources]
    assert contexts == [read + wrote[:i] for read, wrote in turns for i in range(len(wrote))]
    assert example.completion == tuple(token for _, wrote in turns for token in wrote)


def said(text):
    return {"role": "assistant", "content": text}


def test_a_stripped_reply_is_spliced_and_a_summary_begins_a_sequence(episode):
    def agent(create):
        first = create({"role": "user", "content": [{"type": "text", "text": "Well?"}]})
        assert first.choices[0].message.content == "  Yes. \n"
        assert (first.choices[0].finish_reason, first.usage.completion_tokens) == ("stop", 9)
        create(USER, said("Yes."), {"role": "user", "content": "Go on.<|im_end|>"})
        create({"role": "developer", "content": "Be brief."}, {"role": "user", "content": "In sum"})
        create(USER, said("No."), USER)
        create(USER, said("Yes."), {"role": "user", "content": "Or else?"})

    rollout, turns = episode(agent, ["  Yes. \n"])
    assert_trained_as_sampled(rollout, turns)
    start = turns[0][0] + turns[0][1]
    assert [read[: len(start)] == start for read, _ in turns] == [False, True, False, False, True]
    assert turns[1][0].count(turns[0][1][-1]) == turns[4][0].count(turns[0][1][-1])
    assert rollout.trajectory.counts["sequences"] == 4
    assert sum("new_sequence" in message for message in rollout.trajectory.messages) == 2
    assert (rollout.reward, rollout.verdict.rewards) == (1, {"agent": 1})


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "gemma"])
@pytest.mark.parametrize("stream", [False, True])
def test_parallel_calls_of_tools_come_back_with_their_keys_reordered(
    episode, tmp_path, template, stream
):
    def agent(create):
        if stream:
            options = {"tools": [ADD], "stream_options": {"include_usage": True}}
            with episode.client.chat.completions.stream(model="", messages=[USER], **options) as s:
                completion = s.get_final_completion()
        else:
            completion = create(tools=[ADD])
        assert (completion.choices[0].finish_reason, completion.model) == ("tool_calls", "policy")
        assert completion.usage.total_tokens > 100
        calls = completion.choices[0].message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == [{"a": 1, "b": "x"}] * 2
        assert len({call.id for call in calls}) == 2
        function = {"name": "add", "arguments": '{"b":"x","a":1}'}
        rewritten = [{"id": call.id, "type": "function", "function": function} for call in calls]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in calls]
        create(USER, {"role": "assistant", "tool_calls": rewritten}, *results, tools=[ADD])

    model = save_with_template(tmp_path, template)
    rollout, turns = episode(agent, [f"{CALL}\n{CALL}", "Done."], model)
    assert_trained_as_sampled(rollout, turns)
    assert rollout.trajectory.counts == {"sequences": 1, "out_of_turns": 0, "tool_calls": 2}
    assert rollout.response == "Done."


def test_thinking_comes_apart_from_the_content(episode):
    def agent(create):
        message = create().choices[0].message
        assert (message.content, message.reasoning_content) == ("Yes.", "Hm.")
        create(USER, said("Yes."), USER)

    rollout, turns = episode(agent, ["<think>Hm.</think>\nYes."])
    assert rollout.trajectory.counts["sequences"] == 1
    assert_trained_as_sampled(rollout, turns)


def test_a_limit_and_a_stop_text_cut_a_reply(episode):
    def agent(create):
        cut = create(max_tokens=3).choices[0]
        assert (cut.message.content, cut.finish_reason) == ("abc", "length")
        stopped = create(stop="cd", max_completion_tokens=4).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == ("ab", "stop")

    rollout, _ = episode(agent, ["abcdef"])
    assert (rollout.trajectory.truncated, rollout.response) == (False, "ab")


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"n": 2}, "n"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [ADD], "tool_choice": "required"}, "tool_choice"),
        ({"extra_body": {"guided_regex": "a"}}, "guided_regex"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"extra_body": {"messages": [said("Hi")]}}, "messages"),
        ({"extra_body": {"messages": [{**USER, "content": [{"type": "image_url"}]}]}}, "messages"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(episode, options, param):
    def agent(create):
        with pytest.raises(openai.BadRequestError, match=param) as refusal:
            create(**options)
        assert refusal.value.param == param
        create(n=1, frequency_penalty=0, user="me", response_format={"type": "text"}, seed=None)

    assert len(episode(agent)[1]) == 1


def test_the_runs_sampling_holds(episode, caplog, monkeypatch):
    seen, add = [], Scripted.add_request
    monkeypatch.setattr(Scripted, "add_request", lambda *a: (seen.append(a[-1]), add(*a)))
    episode(lambda create: create(temperature=0) and None, rollout__temperature=0.7)
    assert seen[0].distribution.temperature == 0.7
    assert "The agent sets temperature" in caplog.text


def test_a_full_context_and_a_huge_body_are_errors_that_the_agent_can_handle(episode, monkeypatch):
    monkeypatch.setattr(server, "BODY_BYTES", 200_000)

    def agent(create):
        for size in (5000, 150_000):
            with pytest.raises(openai.BadRequestError, match="maximum context length") as full:
                create({"role": "user", "content": "x" * size})
            assert full.value.code == "context_length_exceeded"
        with pytest.raises(openai.APIStatusError, match="at most 200,000 bytes"):
            create({"role": "user", "content": "x" * 200_000})
        create()

    rollout, _ = episode(agent)
    assert (rollout.reward, rollout.trajectory.truncated) == (1, False)


@pytest.mark.parametrize(
    ("limit", "truncated"), [({"rollout__max_turns": 2}, False), ({"rollout__max_tokens": 8}, True)]
)
def test_an_agent_that_raises_at_a_limit_earns_nothing_and_has_not_failed(
    episode, limit, truncated
):
    rollout, turns = episode(lambda create: [create() for _ in range(9)], **limit)
    assert (len(turns), rollout.reward, rollout.trajectory.truncated) == (2, 0, truncated)
    assert rollout.is_graded()


def test_giving_up_never_pays_and_hides_no_other_error(qwen):
    def agent(problem, endpoint):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        create = partial(client.chat.completions.create, model="", messages=[USER])
        plan = create().choices[0].message.content
        while plan == "loop":
            with suppress(openai.BadRequestError):
                create()
        if plan == "typo":
            with suppress(openai.BadRequestError):
                create()
            return {}["typo"]
        return -0.5

    plans = ["stop", "loop", "typo"]
    settings = {"task.agent": agent, "rollout.samples": 3, "rollout.max_turns": 1}
    [group], _, _ = play(qwen, lambda episode, _: plans[episode], settings)
    stopped, looped, broken = group.rollouts
    assert (stopped.reward, looped.reward, looped.failure) == (-0.5, -0.5, None)
    assert "KeyError" in broken.failure


def test_feedback_alone_goes_beside_the_tasks_reward(episode):
    rollout, _ = episode(lambda create: create() and {"feedback": "Hm."}, task__reward=lambda r: 2)
    assert (rollout.reward, rollout.verdict.feedback) == (2, "Hm.")


def test_results_are_put_in_the_order_of_their_calls_and_any_schema_is_read(episode):
    tool = {**ADD, "function": {"name": "add", "parameters": {"properties": {"a": True}}}}

    def agent(create):
        message = create(tools=[tool]).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"result {place}"}
            for place, call in enumerate(message.tool_calls)
        ]
        create(USER, message, *reversed(results), tools=[tool])

    _, turns = episode(agent, [f"{CALL}\n{CALL}", "Done."])
    read = episode.chat.decode(turns[1][0])
    assert read.index("result 0") < read.index("result 1")


def test_a_rows_system_column_is_not_added(qwen):
    def agent(problem, endpoint):
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        return len(client.chat.completions.create(model="", messages=[USER]).choices)

    [group], _, _ = play(qwen, lambda *_: "Yes.", {"task.agent": agent}, row={"system": "Linux"})
    assert "Well?" in group.prompt.text
    assert "Linux" not in group.prompt.text


def test_a_key_serves_only_its_own_episode(qwen):
    endpoints, first_is_over = [], threading.Event()

    def agent(problem, endpoint):
        endpoints.append(endpoint)
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        assert [model.id for model in client.models.list()] == [endpoint.model]
        message = {"role": "user", "content": endpoint.api_key}
        client.chat.completions.create(model="", messages=[message])
        if endpoint is endpoints[0]:
            first_is_over.set()
            return 1
        first_is_over.wait(20)
        for key in (endpoints[0].api_key, "other"):
            for _ in range(500):
                try:
                    client.with_options(api_key=key).models.list()
                    time.sleep(0.02)
                except openai.AuthenticationError:
                    break
            else:
                return 0
        return 1

    [group], _, _ = play(qwen, lambda *_: "Yes.", {"task.agent": agent})
    assert [rollout.reward for rollout in group.rollouts] == [1, 1]
    asked = {rollout.trajectory.messages[0]["content"] for rollout in group.rollouts}
    assert asked == {endpoint.api_key for endpoint in endpoints}
    assert urlsplit(endpoints[0].base_url).hostname == "127.0.0.1"


def test_retries_are_trained_once_and_equal_parallel_calls_each(episode, monkeypatch):
    has_begun, has_hung_up, step = threading.Event(), threading.Event(), Scripted.step

    def slow_step(engine):
        has_begun.set()
        assert has_hung_up.wait(20)
        return step(engine)

    monkeypatch.setattr(Scripted, "step", slow_step)

    def agent(create):
        endpoint, body = episode.endpoint, json.dumps({"model": "any", "messages": [USER]})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
        with socket.create_connection(("127.0.0.1", urlsplit(endpoint.base_url).port)) as link:
            link.sendall(f"{head}Authorization: Bearer {endpoint.api_key}\r\n\r\n{body}".encode())
            assert has_begun.wait(20)
            link.shutdown(socket.SHUT_WR)
            assert link.recv(1) == b""
        episode.client.models.list()
        has_hung_up.set()
        assert create().choices[0].message.content == "0"
        retried = create(extra_headers={"x-stainless-retry-count": "1"})
        assert retried.choices[0].message.content == "0"
        create({"role": "user", "content": "Cancelled"}, stream=True).close()

        async def both():
            async with openai.AsyncOpenAI(
                base_url=endpoint.base_url, api_key=endpoint.api_key
            ) as c:
                calls = (c.chat.completions.create(model="any", messages=[USER]) for _ in range(2))
                return {each.choices[0].message.content for each in await asyncio.gather(*calls)}

        assert asyncio.run(both()) == {"2", "3"}

    rollout, turns = episode(agent, "0123")
    assert len(turns) == 4
    assert_trained_as_sampled(rollout, turns)
