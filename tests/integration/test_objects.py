"""Runs from Python objects in place of files."""

import asyncio
import gc
import os
import signal
import threading
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from datasets import Dataset, DatasetDict
from helpers.runs import ROWS, RUN, column, contents, letters
from helpers.tiny import make_tokenizer, read_rows, stock_model
from transformers import AutoModelForCausalLM

import ramet
from ramet.models.policy import Policy

SHORT = {"steps": 2, "eval.every": 0}


def weights(folder):
    return contents(Path(folder))[2]


def test_objects_and_files_end_with_the_same_weights(train, train_objects, llama):
    train("--out", "files")
    frame = pd.DataFrame(ROWS, index=range(100, 115))
    forms = {
        "list": {},
        "frame": {"train_dataset": frame, "reward_funcs": [lambda r, p: letters(r, p)]},
        "dataset": {"train_dataset": Dataset.from_list(ROWS).with_format("torch")},
        "model": {"model": stock_model(llama), "tokenizer": make_tokenizer()},
    }
    for name, objects in forms.items():
        result = train_objects({"out": name}, **objects)
        assert contents(result.out)[::2] == contents(Path("files"))[::2], name
    assert result.history == read_rows(Path("model/metrics.jsonl"))
    assert ramet.load_run("model") == result
    assert not list(Path("_models").rglob("*.safetensors"))  # The model was as its files have it.


def test_a_dict_can_hold_the_objects(train, llama):
    task = {"train": ROWS, "reward": [letters, lambda r, p: 1, lambda r, p: 2]}
    settings = {"model": llama, "task": task, "rollout.max_tokens": 4, **SHORT}
    metrics = ramet.train(settings).metrics
    assert (metrics["train/reward/lambda"], metrics["train/reward/lambda_2"]) == (1, 2)


def test_cells_of_a_data_frame_are_plain_values(train_objects):
    rows = [row | {"tags": np.array([1, 2]), "note": np.nan} for row in ROWS]
    seen = []
    train_objects(
        SHORT,
        train_dataset=pd.DataFrame(rows),
        reward_funcs=lambda response, row: seen.append((row["tags"], row["note"])) or 0,
    )
    assert repr(seen[0]) == "([1, 2], None)"


def test_a_reward_keeps_its_state_and_the_same_call_resumes(train_objects, capsys):
    class Counting:
        def __init__(self):
            self.calls, self.threads = 0, set()

        def __call__(self, response, problem):
            self.calls += 1
            self.threads.add(threading.current_thread().name)
            return letters(response, problem)

    reward = Counting()
    for steps in (2, 3):
        train_objects(SHORT | {"steps": steps}, reward_funcs=reward)
    assert (reward.calls, reward.threads) == (3 * 12, {"MainThread"})
    train_objects(SHORT | {"steps": 4}, reward_funcs=Counting())  # As after a kernel's restart.
    assert capsys.readouterr().err.count("Resuming after") == 2


def scaled(scale):
    return lambda response, problem: scale * letters(response, problem)


def test_a_changed_function_or_data_set_is_noticed(train_objects, command):
    train_objects(SHORT, reward_funcs=scaled(1))
    train_objects(SHORT | {"steps": 3}, reward_funcs=scaled(1))
    with pytest.raises(ramet.UsageError, match=r"contents of task\.reward have changed"):
        train_objects(SHORT | {"steps": 4}, reward_funcs=scaled(2))
    with pytest.raises(ramet.UsageError, match=r"contents of task\.train have changed"):
        train_objects(SHORT | {"steps": 4}, reward_funcs=scaled(1), train_dataset=ROWS[1:])
    for arguments in (["train", "run/config.toml"], ["eval", "run"], ["modal", "run/config.toml"]):
        code, _, err = command(*arguments)
        assert (code, "an object that this run was given in Python" in err) == (2, True), err
    train_objects(SHORT | {"steps": 4}, reward_funcs=scaled(2), accept_changes=True)


def test_async_rewards_wait_together(train_objects):
    waiting, everyone = [], asyncio.Event()

    async def judge(response, problem):
        waiting.append(response)
        if len(waiting) == 12:
            everyone.set()
        await everyone.wait()  # One at a time, the first call would run out of time.
        return letters(response, problem)

    metrics = train_objects(SHORT | {"steps": 1, "task.timeout": 20}, reward_funcs=judge).metrics
    assert metrics["train/failures"] == 0


def test_a_task_a_sampler_and_an_eval_set(train_objects):
    class Echo(ramet.Task):
        def __init__(self, system):
            self.system = system

        def prompt(self, problem):
            turns = {"system": self.system, "user": problem["question"]}
            return [{"role": role, "content": text} for role, text in turns.items()]

        def grade(self, response, problem):
            return ramet.Verdict({"letters": letters(response, problem)}, False)

    class Fixed(ramet.Sampler):
        def __init__(self, rows, categories, seed, index):
            self.index = index

        def draw(self, count):
            return [self.index] * count

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    settings = {"task.reward": [], "task.prompt": "auto", "steps": 1}
    objects = {"train_dataset": ROWS[:9], "eval_dataset": ROWS[9:], "reward_funcs": None}
    objects["task"] = Echo("Be brief.")
    result = train_objects(settings, sampler=partial(Fixed, index=4), **objects)
    prompts = {row["prompt"] for row in read_rows(RUN / "rollouts" / "train-1.jsonl")}
    assert prompts == {"<bos>[system]Be brief.<eos>[user]4+1?<eos>[assistant]"}
    assert result.metrics["eval/problems"] == 6
    again = ramet.evaluate(RUN, **objects).metrics
    assert again["eval/reward"] == result.metrics["eval/reward"]


def test_a_changed_model_in_memory_is_what_is_trained_and_stays_as_it_is(train_objects, llama):
    model = stock_model(llama)
    model.model.norm.weight.data *= 3
    model.save_pretrained("changed")
    make_tokenizer().save_pretrained("changed")
    for steps in (1, 2):
        train_objects(SHORT | {"steps": steps}, model=model)
    train_objects(SHORT | {"out": "files", "model": "changed"})
    assert weights(RUN) == weights("files")
    assert torch.equal(model.lm_head.weight, stock_model(llama).lm_head.weight)
    assert len(list(Path("_models").rglob("model.safetensors"))) == 1


def test_a_peft_model_in_memory_is_trained_further(train_objects, llama):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(stock_model(llama), lora), torch.tensor([[5, 6, 7]])
    train_objects(SHORT | {"optim.lr": 0}, model=model)
    saved = AutoModelForCausalLM.from_pretrained(RUN / "model")
    assert saved.peft_config["default"].base_model_name_or_path == llama
    torch.testing.assert_close(saved(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_objects_reach_the_other_ranks_or_are_refused_with_the_reason(train_objects):
    def entropic(logprobs, advantages, old_entropy, step_entropy, log):
        log("high", high := old_entropy > step_entropy.mean())
        return -advantages * logprobs * high

    ranks, lock = SHORT | {"steps": 1, "cluster.workers": 2}, threading.Lock()
    with pytest.raises(ramet.UsageError, match=r"cannot be sent to the other ranks.*lock"):
        train_objects(ranks, reward_funcs=lambda response, problem: float(lock.locked()))
    for out, settings in {"run": ranks, "one": SHORT | {"steps": 1}}.items():
        train_objects(settings | {"out": out}, reward_funcs=scaled(2), loss=entropic)
    for name in ("train/reward", "train/grad_norm", "train/plugin/high"):
        assert column(name) == pytest.approx(column(name, Path("one")), rel=1e-4)


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ramet.UsageError, ZeroDivisionError])
def test_the_models_are_freed_however_a_run_ends(train_objects, monkeypatch, ending):
    policies, materialize = weakref.WeakSet(), Policy.materialize
    monkeypatch.setattr(Policy, "materialize", lambda p: policies.add(p) or materialize(p))

    def loss(logprobs, advantages, step):
        if step == 2 and ending is KeyboardInterrupt:
            os.kill(os.getpid(), signal.SIGINT)
        assert step == 1 or ending is not ramet.UsageError
        return -advantages * logprobs

    class Failing(ramet.Callback):
        def on_step_end(self, event):
            assert len(policies) == 2
            event.log("share", 1 / (event.step != 2 or ending is not ZeroDivisionError))

    run = partial(train_objects, SHORT | {"algorithm.kl": 0.1}, loss=loss, callbacks=[Failing()])
    gc.disable()
    try:
        with pytest.raises(ending) if ending else nullcontext() as caught:
            run()
    finally:
        gc.enable()
    assert not policies, caught
    saved = {path.name for path in (RUN / "checkpoints").iterdir()}
    assert saved == {"step-2" if ending in (None, ZeroDivisionError) else "step-1"}


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"train_dataset": DatasetDict(train=Dataset.from_list(ROWS))}, "one of its splits"),
        ({"train_dataset": iter(ROWS)}, "Of a stream"),
        ({"train_dataset": ["1+1?"]}, "does not exist. Give a file"),
        ({"train_dataset": []}, "holds no row"),
        ({"reward_funcs": 3}, "cannot be called"),
        ({"model": 3}, "model is a int"),
        ({"task": letters}, "is not a task"),
        ({"sampler": ramet.Curriculum(["a"])}, "Give a subclass of ramet.Sampler"),
        ({"callbacks": [ramet.Callback]}, "Give an instance"),
        ({"callbacks": [print]}, "is no callback"),
    ],
)
def test_a_wrong_object_is_refused_before_the_run(train_objects, objects, message):
    with pytest.raises(ramet.UsageError, match=message):
        train_objects(**objects)
    assert not RUN.exists()
