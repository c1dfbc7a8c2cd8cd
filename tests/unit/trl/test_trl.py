"""`ramet.trl`, against naive versions of TRL's formulas. benchmarks/trl_scripts.py runs TRL."""

import math
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
import transformers
from datasets import Dataset
from helpers.tiny import (
    TEMPLATE,
    make_tokenizer,
    naive_logprobs,
    read_rows,
    save_reward_model,
    save_tiny,
    stock_model,
)
from peft import IA3Config, LoraConfig

import ramet
from ramet.learner.optimizer import Optimizer
from ramet.trl import GRPOConfig, GRPOTrainer
from ramet.trl.config import translate
from ramet.trl.parts import trl_advantages

TEXTS = [{"prompt": f" {i}+1 = ", "system": "unused", "tokens": i} for i in range(7)]
CHATS = [{"prompt": [{"role": "user", "content": f"{i}?"}]} for i in range(7)]
IDS = torch.tensor([[5, 6, 7]])


def letters(completions, **_):
    return [sum(c.isascii() and c.isalpha() for c in str(text)) for text in completions]


@pytest.fixture
def make(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def trainer(arguments=(), **others):
        usual = {"max_steps": 2, "num_generations": 4, "max_completion_length": 6, "bf16": False}
        args = GRPOConfig("out", **usual | {"learning_rate": 1e-2} | dict(arguments))
        given = {"model": llama, "reward_funcs": letters, "train_dataset": Dataset.from_list(TEXTS)}
        return GRPOTrainer(args=args, **given | others)

    return trainer


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_the_first_update_is_trls(make, llama, loss_type):
    calls = []

    def sometimes(prompts, completions, completion_ids, tokens, **_):
        calls.append((prompts[0], completions, completion_ids, tokens[0]))
        return [None if i == 1 else ids[0] % 5 for i, ids in enumerate(completion_ids)]

    arguments = {"max_steps": 1, "reward_weights": [0.5, 2], "gradient_accumulation_steps": 2}
    arguments |= {"loss_type": loss_type, "shuffle_dataset": False, "max_grad_norm": 0.01}
    trainer = make(arguments, reward_funcs=[letters, sometimes])
    trainer.train()
    stock, tokenizer, terms = stock_model(llama), make_tokenizer(), []
    assert [(call[0], call[3]) for call in calls] == [(f" {i}+1 = ", i) for i in range(4)]
    for prompt, texts, ids, _ in calls:
        assert texts == tokenizer.batch_decode(ids, skip_special_tokens=True)
        pairs = enumerate(zip(letters(texts), ids, strict=True))
        rewards = [0.5 * count + 2 * (i != 1) * (own[0] % 5) for i, (count, own) in pairs]
        rows = naive_logprobs(stock, [(tokenizer.encode(prompt), own) for own in ids])
        for reward, row in zip(rewards, rows, strict=True):
            terms.append(-(reward - fmean(rewards)) / (stdev(rewards) + 1e-4) * row)
    losses = {
        "dapo": torch.cat(terms).mean(),
        "grpo": sum(term.mean() for term in terms) / 16,
        "dr_grpo": torch.cat(terms).sum() / (16 * 6),
    }
    losses[loss_type].backward()
    norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.01)
    torch.optim.AdamW(stock.parameters(), 1e-2, weight_decay=0).step()
    assert trainer.result.metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    for ours, theirs in zip(trainer.model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def test_the_other_advantages_are_trls():
    named = [[(1, 0.5), (0, None), (None, None), (0, 2)], [(1, 1), (1, 0), (0, 0), (1, 3)]]
    rollouts = [
        [
            {"rewards": dict(zip("ab", pair, strict=True)), "masked": pair == (0, 2)}
            for pair in group
        ]
        for group in named
    ]
    options = {"weights": {"a": 2, "b": 1}}
    sums = [[2.5, 0, 2], [3, 2, 0, 5]]
    centred = [value - fmean(group) for group in sums for value in group]

    def found(**more):
        values = trl_advantages(rollouts, **options, **more).flatten().tolist()
        assert values.pop(2) == 0
        return pytest.approx(values, abs=1e-5)

    assert found(scale="none") == centred
    assert found(scale="none", by_sequence=True) == [value * 7 / 8 for value in centred]
    assert found(scale="batch") == [c / (stdev([*sums[0], *sums[1]]) + 1e-4) for c in centred]
    totals = []
    for group in named:
        columns = [[v for v in column if v is not None] for column in zip(*group, strict=True)]
        for pair in (pair for pair in group if pair != (None, None)):
            terms = zip(pair, columns, (2, 1), strict=True)
            totals.append(
                sum(w * (v - fmean(c)) / (stdev(c) + 1e-4) for v, c, w in terms if v is not None)
            )
    assert found(decoupled=True) == [(t - fmean(totals)) / (stdev(totals) + 1e-4) for t in totals]


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ({}, (1, 1, 1, 300)),
        ({"gradient_accumulation_steps": 4, "num_train_epochs": 0.5}, (4, 1, 1, 13)),
        ({"steps_per_generation": 6, "gradient_accumulation_steps": 2}, (6, 3, 1, 48)),
        ({"generation_batch_size": 16, "num_iterations": 2, "max_steps": 40}, (2, 2, 2, 10)),
        (
            {"steps_per_generation": 1, "gradient_accumulation_steps": 2, "max_steps": 5},
            (2, 1, 1, 5),
        ),
    ],
)
def test_the_batch_arithmetic_is_trls(arguments, wanted):
    settings = translate(GRPOConfig(**arguments), 100)
    keys = ("rollout.prompts", "optim.minibatches", "optim.epochs", "steps")
    assert tuple(settings[key] for key in keys) == wanted


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("linear", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("cosine_with_min_lr", {"min_lr": 0.004}),
        ("polynomial", {"power": 2.0}),
        ("inverse_sqrt", {}),
        ("warmup_stable_decay", {"num_decay_steps": 3}),
    ],
)
def test_each_update_has_the_learning_rate_of_transformers(make, monkeypatch, shape, options):
    rates, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, lr: rates.append(lr) or step(self, lr))
    arguments = {"lr_scheduler_type": shape, "lr_scheduler_kwargs": options, "warmup_steps": 2}
    make(arguments | {"max_steps": 6, "num_iterations": 2}).train()
    optimizer, wanted = torch.optim.SGD([torch.zeros(1)], 0.01), []
    scheduler = transformers.get_scheduler(shape, optimizer, 2, 6, options)
    for _ in range(6):
        wanted += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == wanted


def test_a_script_with_a_model_in_memory_lora_and_a_reward_model(make, llama, capsys):
    model, logs = stock_model(llama), []

    class Stopping(transformers.TrainerCallback):
        def on_log(self, args, state, control, **values):
            logs.append(values["logs"])
            control.should_training_stop = state.global_step == 4

    arguments = {"max_steps": 9, "logging_steps": 2, "beta": 0.1, "ddp_timeout": 60}
    trainer = make(
        arguments | {"report_to": "neptune"},
        model=model,
        reward_funcs=[letters, save_reward_model(Path("judge"))],
        train_dataset=CHATS[:5],
        eval_dataset=CHATS[4:],
        processing_class=make_tokenizer(),
        peft_config=LoraConfig(r=2, lora_alpha=4, task_type="CAUSAL_LM"),
        callbacks=[Stopping()],
    )
    assert "ignored: ddp_timeout.\nWarning: report_to has 'neptune'" in capsys.readouterr().err
    before = trainer.evaluate()
    assert trainer.train().global_step == 4
    history, entry = trainer.result.history, trainer.state.log_history[1]
    assert (entry["step"], entry["epoch"], len(logs)) == (4, 2, 2)
    assert entry["rewards/judge/mean"] == pytest.approx(
        fmean(row["train/reward/judge"] for row in history[3:])
    )
    after = trainer.evaluate()
    assert after["eval_rewards/letters/mean"] != before["eval_rewards/letters/mean"]
    err = capsys.readouterr().err
    assert ("trained on 1 of these" in err, "has changed" in err) == (True, False)
    assert (err.count("Evaluating on 2 "), err.count("Loading the reward model")) == (2, 1)
    trainer.save_model()
    saved = stock_model("out")
    assert sorted(saved.peft_config["default"].target_modules) == ["q_proj", "v_proj"]
    assert not torch.allclose(saved(IDS).logits, stock_model(llama)(IDS).logits, atol=0.01)
    for trained in (model, trainer.model):
        torch.testing.assert_close(trained(IDS).logits, saved(IDS).logits, atol=1e-4, rtol=0)


def test_train_starts_anew_unless_it_is_told_to_resume(make):
    class Interrupting(ramet.Callback):
        def on_log(self, event):
            if event.step == 2:
                raise KeyboardInterrupt

    arguments = {"max_steps": 4, "logging_steps": 1}
    whole = make(arguments)
    whole.train()
    stopped = make(arguments, callbacks=[Interrupting()])
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    stopped.save_model("early")
    with pytest.raises(ramet.UsageError, match="newest checkpoint, checkpoint-2"):
        make(arguments).train("out/checkpoint-1")
    resumed = make(arguments)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(resumed.model(IDS).logits, whole.model(IDS).logits)
    rewards = ([row.get("reward") for row in own.state.log_history] for own in (resumed, whole))
    assert next(rewards) == next(rewards)
    resumed.train()  # From the trained weights.
    assert sorted(path.name for path in Path("out").glob("run-*")) == ["run-1", "run-2", "run-3"]
    firsts = [read_rows(Path(f"out/run-{n}/metrics.jsonl"))[1]["train/entropy"] for n in (1, 3)]
    assert not math.isclose(*firsts)


@pytest.mark.parametrize(
    ("arguments", "others", "message"),
    [
        ({"delta": 2.0}, {}, "delta=2.0 would change the result"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, {}, "One of min_lr or min_lr_rate"),
        ({"lr_scheduler_kwargs": {"power": 2}}, {}, "linear refuses its options"),
        ({"chat_template_kwargs": "think"}, {}, "Give a dict, or JSON"),
        ({"generation_batch_size": 8, "steps_per_generation": 2}, {}, "Give either"),
        ({"loss_type": "sapo"}, {}, "does not have loss_type='sapo'"),
        ({"loss_type": "bnpo", "gradient_accumulation_steps": 2}, {}, "Choose 'dapo'"),
        ({"lerning_rate": 1}, {}, "Did you mean 'learning_rate'"),
        ({"num_generations": 3}, {}, "multiple of num_generations"),
        ({"num_iterations": 3}, {}, "multiple of 3"),
        ({"model_init_kwargs": {"revision": "v2"}}, {}, "revision"),
        ({"reward_weights": [1, 2]}, {}, "2 reward_weights for 1"),
        ({"eval_strategy": "epoch"}, {}, "Give an eval_dataset"),
        ({}, {"rollout_func": print}, "does not have the argument rollout_func"),
        ({}, {"tools": [letters]}, "list of messages"),
        ({}, {"peft_config": IA3Config()}, "only LoRA"),
        ({}, {"peft_config": LoraConfig(target_modules="none.*")}, "peft cannot add"),
        ({}, {"train_dataset": [{"question": "Why?"}] * 2}, "no `prompt`"),
        ({}, {"train_dataset": TEXTS + CHATS}, "row 8: some prompts are text"),
        ({}, {"callbacks": [transformers.ProgressCallback]}, "never calls"),
        ({}, {"reward_funcs": lambda completions, **_: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_what_ramet_lacks_is_refused_by_name(make, arguments, others, message):
    with pytest.raises(ramet.UsageError, match=message):
        make(arguments, **others).train()


def test_a_reward_of_any_signature_gets_trls_arguments_and_steps(make):
    seen = set()

    def decorated(*arguments, **given):
        state = given["trainer_state"]
        seen.add((state.global_step, state.max_steps, round(3 * state.epoch)))
        return letters(*arguments, **given)

    rewards = [decorated, lambda tokens, **_: tokens]
    make({"max_steps": 4, "num_iterations": 2}, reward_funcs=rewards).train()
    assert seen == {(0, 4, 0), (2, 4, 1)}


def test_an_environment_needs_no_data_set_and_no_other_reward(make, tmp_path):
    class Game:
        made = 0

        def reset(self, **_):
            Game.made += 1
            self.number = Game.made
            return "Play."

        def move(self, place: int) -> str:
            return "Moved."

        def get_reward(self):
            return self.number % 2

    model = save_tiny(tmp_path / "long", max_position_embeddings=1024)
    given = {"model": model, "reward_funcs": None, "train_dataset": None}
    trainer = make({"logging_steps": 1}, environment_factory=Game, **given)
    trainer.train()
    entry = trainer.state.log_history[0]
    assert (entry["rewards/environment/mean"], entry["tools/call_frequency"]) == (0.5, 0)
    assert entry["grad_norm"] > 0
    assert '"name": "move"' in read_rows(Path("out/run-1/rollouts/train-1.jsonl"))[0]["prompt"]


def test_cells_that_are_run_again(make, llama):
    def failing(completions, trainer_state, **_):
        return letters(completions) if trainer_state.global_step < 1 else 1 / 0

    model = stock_model(llama)
    with pytest.raises(ramet.UsageError):
        make(model=model, reward_funcs=failing).train()
    fixed = make(model=model)
    with pytest.raises(ramet.UsageError, match="reward have changed"):
        fixed.train(resume_from_checkpoint=True)
    assert fixed.train(resume_from_checkpoint=True, accept_changes=True).global_step == 2
    adapted = make(model=model, peft_config=LoraConfig(r=2))
    adapted.train()
    with pytest.raises(ramet.UsageError, match="Load the model again"):
        make(model=model).train()
    adapted.save_model("saved")
    Path("saved/README.md").write_text("Mine.")
    fixed.save_model("saved")
    assert not Path("saved/adapter_config.json").exists()
    assert Path("saved/README.md").read_text() == "Mine."
    assert transformers.AutoTokenizer.from_pretrained("saved").chat_template == TEMPLATE
    edited = make()
    edited.model.lm_head.requires_grad_(False)
    with pytest.raises(ramet.UsageError, match="weight is frozen"):
        edited.train()


@pytest.mark.parametrize("in_memory", [False, True])
def test_asking_for_the_model_with_its_adapter_changes_no_number(make, llama, in_memory):
    def logits(*, asks):
        model = stock_model(llama) if in_memory else llama
        trainer = make({"beta": 0.1}, model=model, peft_config=LoraConfig(r=2, lora_dropout=0.1))
        early = trainer.model if asks else None
        trainer.train()
        assert trainer.model is early or not asks
        return trainer.model.merge_and_unload().eval()(IDS).logits

    asked = logits(asks=True)
    assert torch.equal(asked, logits(asks=False))
    assert not torch.allclose(asked, stock_model(llama)(IDS).logits, atol=0.01)


def test_a_lora_config_that_the_settings_cannot_hold_is_applied_by_peft(make):
    trainer = make(peft_config=LoraConfig(r=2, use_rslora=True, target_modules=r".*1.mlp.up_proj"))
    trainer.train()
    trainer.save_model()
    saved = stock_model("out")
    assert saved.peft_config["default"].use_rslora
    [weight] = (p for name, p in saved.named_parameters() if "lora_B" in name)
    assert weight.any()
    torch.testing.assert_close(saved(IDS).logits, trainer.model(IDS).logits)


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2)])
def test_a_run_that_a_callback_has_stopped_resumes_to_the_same_end(make, adapter):
    class Stopping(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    def trained(resume=None, **others):
        trainer = make({"max_steps": 4, "logging_steps": 1}, peft_config=adapter, **others)
        model = trainer.model
        trainer.train(resume)
        trainer.save_state()
        logs = [entry | {"step_time": 0} for entry in trainer.state.log_history[:-1]]
        return logs, model(IDS).logits.tolist()

    whole = trained()
    assert len(trained(callbacks=[Stopping()])[0]) == 2
    assert trained(resume=True) == whole


def test_the_logs_have_trls_figures_and_what_a_reward_logs(make, capsys):
    calls = []

    def loud(completions, completion_ids, tokens, log_metric, **_):
        calls.append((letters(completions), tokens[0]))
        log_metric("row", tokens[0])
        return letters(completions)

    rows = [{"prompt": f"\x1b[2J{i}", "tokens": i} for i in range(5)]
    arguments = {"max_steps": 1, "logging_steps": 1, "eval_strategy": "steps", "min_p": 0.5}
    arguments |= {"log_completions": True, "num_completions_to_print": 3}
    sets = {"low": [{"prompt": "a", "tokens": 10}], "high": [{"prompt": "b", "tokens": 30}]}
    trainer = make(arguments, reward_funcs=loud, train_dataset=rows, eval_dataset=sets)
    trainer.train()
    _, step, last, _ = trainer.state.log_history
    assert {len(group) for group, _ in calls} == {4}  # No greedy evaluation adds to the means.
    trained = [call for call in calls if call[1] < 5]
    rewards = [reward for group, _ in trained for reward in group]
    assert step["reward_std"] == step["rewards/loud/std"] == pytest.approx(stdev(rewards))
    assert step["row"] == fmean(row for _, row in trained)
    assert trainer.result.history[1]["logged/train/row"] == step["row"]
    again = trainer.evaluate()
    for name in sets:
        saved = read_rows(Path("out/run-1/rollouts/eval-1.jsonl"))
        wanted = fmean(
            row["reward"] for row in saved if row["prompt"].endswith(sets[name][0]["prompt"])
        )
        assert last[f"eval_{name}_reward"] == again[f"eval_{name}_reward"] == wanted
    assert last["eval_low_reward"] != last["eval_high_reward"]
    assert last["eval_row"] == again["eval_row"] == 20
    out = capsys.readouterr().out
    assert (out.count("Completion (reward"), "\x1b" in out, r"\x1b[2J" in out) == (3, False, True)
    trainer.save_model()
    assert transformers.GenerationConfig.from_pretrained("out").min_p == 0.5


def test_files_that_would_stop_the_script_at_its_end_are_named_before_training(make, capsys):
    Path("out").mkdir()
    for name in ("model.safetensors", "train_results.json", "notes.txt"):
        Path("out", name).write_text("From TRL.")
    trainer = make({"max_steps": 1})
    trainer.save_state()
    trainer.train()
    before_training = capsys.readouterr().err.partition("Step 1")[0]
    assert "out holds model.safetensors, train_results.json, which" in before_training


def test_min_p_of_1_leaves_one_response(make):
    make({"min_p": 1.0, "max_steps": 1}).train()
    rows = read_rows(Path("out/run-1/rollouts/train-1.jsonl"))
    assert len({(row["prompt"], row["response"]) for row in rows}) == 2


def test_a_subclass_that_overrides_the_loss_is_refused():
    with pytest.raises(ramet.UsageError, match="overrides _compute_loss"):
        type("Own", (GRPOTrainer,), {"_compute_loss": print})
