"""The real buffer, worker and driver, with rollouts that go on under new weights."""

import json
import sys
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from helpers.episodes import save_with_template
from helpers.tiny import naive_logprobs, stock_model

import ramet
from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.errors import ClusterError
from ramet.launch.actor_pool import ActorPool, Order, Report
from ramet.launch.captured import Captured
from ramet.launch.local import ModelSetup
from ramet.launch.ray import RolloutActor
from ramet.rollout.buffer import RolloutBuffer
from ramet.rollout.mix import open_mix
from ramet.rollout.quota import Lookahead, Quota
from ramet.trainer.objects import using_objects
from ramet.types import Completion, GroupRequest, Problem, Stream
from ramet.version import VERSION

LENGTHS = {"quick": 3, "slow": 30}
PROBLEMS = [
    Problem(f"{q}{i}", {"question": q}, q, kind="custom") for q in LENGTHS for i in range(4)
]


class Counting:
    """An engine that writes a token a step, with minus the weights' version as its log-probability.

    A reply is as long as the question in its prompt says.
    """

    name = "counting"

    def __init__(self, chat):
        self.chat, self.running = chat, {}
        self.generated = self.steps = self.version = 0

    def add_request(self, id, prompt, params):
        length = LENGTHS["slow" if "slow" in self.chat.decode(prompt) else "quick"]
        self.running[id] = length, list(params.written.logprobs)

    def step(self):
        self.steps, self.generated = self.steps + 1, self.generated + len(self.running)
        for _, logprobs in self.running.values():
            logprobs.append(-self.version)
        ended = [id for id, (length, logprobs) in self.running.items() if len(logprobs) == length]
        return {id: self._take(id, 0) for id in ended}

    def abort_requests(self):
        return {id: self._take(id, 70) for id in list(self.running)}

    def sleep(self):
        pass

    def _take(self, id, last_token):
        logprobs = tuple(self.running.pop(id)[1])
        tokens = ((70,) * (len(logprobs) - 1) + (last_token,))[: len(logprobs)]
        return Completion(tokens, logprobs, 0.0, truncated=bool(last_token))


@contextmanager
def model_setup(path, settings=(), **objects):
    usual = {"model": path, "rollout.samples": 2, "rollout.max_tokens": 40, "device": "cpu"}
    usual |= {"precision": "fp32", "task.prompt": "{question}"}
    usual["task.reward"] = lambda response, problem: len(response)
    with using_objects(usual | dict(settings), objects) as config, open_mix(config) as mix:
        yield ModelSetup(config, mix)


def counting_buffer(setup, steps=12):
    config, engine = setup.config, Counting(setup.renderers[""].chat)
    sampler = ProblemSampler(PROBLEMS, ["default"], config.curriculum, config.prompting, seed=1)
    lookahead = Lookahead.of(4, 1, is_async=False, is_partial=True)
    return RolloutBuffer(
        sampler, setup.build_rollouts(engine)[Stream.TRAIN], 4, 0, steps, lookahead
    )


def run(buffer, steps):
    batches = []
    for step in steps:
        buffer.worker.engine.version = step
        batches.append(buffer.next_batch(step))
    return batches


def test_problems_that_are_ten_times_longer_are_trained_on_as_often(llama):
    with model_setup(llama) as setup:
        batches = run(buffer := counting_buffer(setup), range(1, 13))
    groups = [group for batch in batches for group in batch]
    assert Counter(group.request.problem.id for group in groups) == {p.id: 6 for p in PROBLEMS}
    assert buffer.worker.engine.generated == 24 * 2 * (3 + 30)
    assert buffer.worker.engine.steps < 0.6 * 12 * 30
    versions = []
    for step, batch in enumerate(batches, 1):
        for group in batch:
            completion = group.rollouts[0].completion
            assert len(completion.token_ids) == LENGTHS[group.request.problem.category]
            assert step + completion.logprobs[0] <= group.staleness <= 2
            versions.append(len(set(completion.logprobs)))
    assert max(versions) > 1


@pytest.mark.parametrize("stop", [1, 2, 3, 6])
def test_a_resume_has_every_carried_token_and_generates_none_again(llama, stop):
    with model_setup(llama) as setup:
        first, second = counting_buffer(setup), counting_buffer(setup)
        run(first, range(1, stop + 1))
        before, state = first.worker.engine.generated, json.dumps(first.state_dict())
        second.load_state_dict(json.loads(state))
        assert json.dumps(second.state_dict()) == state
        assert run(second, range(stop + 1, 13)) == run(first, range(stop + 1, 13))
    assert second.worker.engine.generated == first.worker.engine.generated - before


@pytest.mark.parametrize("is_paused", [True, False], ids=["between steps", "in flight"])
def test_each_token_has_the_probability_of_its_own_weights_and_reads_no_old_key(llama, is_paused):
    old, new = stock_model(llama), stock_model(llama)
    torch.manual_seed(0)
    for weight in new.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    requests = [GroupRequest(problem, Stream.TRAIN, n) for n, problem in enumerate(PROBLEMS[3:5])]
    with model_setup(llama, {"rollout.max_tokens": 24}) as setup:
        policy = setup.load_for_generation()
        worker, steps = setup.build_rollouts(setup.build_engine(policy))[Stream.TRAIN], count()
        worker.submit(requests, {})
        worker.play(until=lambda: next(steps) == 18)
        if is_paused:
            worker.pause()
        worker.update_weights({name: weight.float() for name, weight in new.named_parameters()})
        groups = worker.take(Quota.all_of(requests))
    pairs = [(g.prompt.token_ids, r.completion) for g in groups for r in g.rollouts]
    assert max(len(completion.token_ids) for _, completion in pairs) == 24
    for prompt, completion in pairs:
        example = [(list(prompt), completion.token_ids)]
        [before], [after] = (naive_logprobs(model, example) for model in (old, new))
        # An engine may have a step under way when it is stopped.
        splits = [torch.cat([before[:n], after[n:]]).tolist() for n in (17, 18, 19)]
        assert any(list(completion.logprobs) == pytest.approx(s, abs=1e-4) for s in splits)


class Greeter(ramet.Environment):
    """Answers with `answer`, twice. A rollout's first reply is quick, and its others are slow."""

    answer = "slow"

    def reset(self, problem, seed):
        self.left = 3
        return "quick"

    def step(self, reply):
        self.left -= 1
        return ramet.Step(self.answer, 1.0, not self.left)


@pytest.mark.parametrize(("answer", "kept_tokens"), [("slow", 3 + 30 + 5), ("slow!", 3)])
def test_a_resume_replays_an_episode_for_as_long_as_its_environment_answers_alike(
    llama, monkeypatch, answer, kept_tokens
):
    monkeypatch.setattr(Counting, "add_request", add_turn)
    settings = {"task.environment": Greeter, "task.reward": [], "task.prompt": "auto"}
    request = GroupRequest(replace(PROBLEMS[0], kind="environment"), Stream.TRAIN, 0)
    with model_setup(llama, settings | {"rollout.max_tokens": 99}) as setup:
        first, second = (counting_buffer(setup).worker for _ in range(2))
        first.submit([request], {})
        first.play(until=lambda: first.engine.steps == 3 + 30 + 5)
        first.pause()
        first.close()
        monkeypatch.setattr(Greeter, "answer", answer)
        second.engine.version = 1
        second.submit([request], first.replies())
        [group] = second.take(Quota.all_of([request]))
    for rollout in group.rollouts:
        assert rollout.completion.logprobs == (0,) * kept_tokens + (-1,) * (63 - kept_tokens)
        assert rollout.reward == 3
        assert [m["content"] for m in rollout.trajectory.messages[2::2]] == [answer] * 2


def add_turn(engine, id, prompt, params, add_request=Counting.add_request):
    add_request(engine, id, prompt + params.history, params)


class Notebook:
    """An environment of TRL's kind, whose instances are used again and read by the reward."""

    def reset(self, question, **row):
        self.question = question

    def note(self, text: str) -> str:
        """Takes a note.

        Args:
            text: The note.
        """
        return text


def test_an_instance_is_not_used_again_before_the_reward_has_read_it(tmp_path):
    def matches(environments, question, **columns):
        return [float(e.question == q) for e, q in zip(environments, question, strict=True)]

    settings = {"task.environment": Notebook, "task.reward": matches, "task.workers": 0}
    path = save_with_template(tmp_path, "qwen2_5")
    with model_setup(path, settings) as setup:
        batches = run(counting_buffer(setup), range(1, 13))
    assert {r.reward for batch in batches for group in batch for r in group.rollouts} == {1}


def test_a_ray_actor_takes_weights_requests_and_an_evaluation_in_flight(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda reference: {}))
    monkeypatch.setattr("ramet.launch.ray.SLICE_SECONDS", 0)  # One decode step an order.
    with model_setup(llama) as setup:
        engine = Counting(setup.renderers[""].chat)
        engine.update_weights = lambda weights: setattr(engine, "version", engine.version + 1)
        actor = RolloutActor(setup.config, {}, {}, b"", {}, 1, None, VERSION)
        actor._setup, actor._workers, actor._places = setup, setup.build_rollouts(engine), {}

        def advance(orders, stream, weights, problem=None, number=0, wanted=()):
            requests = [GroupRequest(problem, stream, number)] if problem else []
            for _ in range(orders):
                report = actor.advance(Order(stream, requests, wanted, weights)).release()
                requests = []
            return report, [group.rollouts[0].completion.logprobs for group in report.graded]

        assert advance(10, Stream.TRAIN, b"first", PROBLEMS[-1])[0] == Report([], {0}, set())
        assert advance(3, Stream.TRAIN, b"second", PROBLEMS[0], 1)[0] == Report([], {0, 1}, {1})
        assert advance(1, Stream.TRAIN, b"second", wanted=[1])[1] == [(-2,) * 3]
        assert advance(3, Stream.EVAL, b"third", PROBLEMS[0])[1] == [(-3,) * 3]
        assert advance(17, Stream.TRAIN, b"third")[1] == [(-1,) * 10 + (-2,) * 3 + (-3,) * 17]


def test_a_group_that_kills_every_actor_ends_the_run():
    orders = []

    def lose_all(order):
        orders.append(order)
        return Captured(Report([], set(), set()), {})

    actor = SimpleNamespace(advance=SimpleNamespace(remote=lose_all))
    request = GroupRequest(PROBLEMS[0], Stream.TRAIN, 0)
    with closing(ActorPool(SimpleNamespace(get=list, kill=id), [actor])) as pool:
        pool.submit(Stream.TRAIN, [request])
        with pytest.raises(ClusterError, match="4 have died on the same prompts"):
            pool.take(Stream.TRAIN, Quota.all_of([request]))
    assert [order.requests for order in orders] == [[request]] * 4
