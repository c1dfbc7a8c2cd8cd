"""Whole runs of a tiny model under each algorithm."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers import ROOT
from helpers.runs import RUN, column, contents, gain
from helpers.tiny import TEMPLATE, make_tokenizer, read_rows, save_tiny, write_rows
from safetensors.torch import load_file

import ramet
from ramet.environments.built_in import Digits
from ramet.learner.batch import Batch
from ramet.learner.learner import Learner
from ramet.tasks.cipher import make_code

NAMES = ["grpo", "ppo", "gdpo", "sdpo", "rloo", "dr_grpo", "dapo", "gspo", "cispo"]
LONG = ["--steps", 20, "--rollout.samples", 8, "--eval.every", 0, "--checkpoint.every", 0]
ONE_STEP = ["--steps", 1, "--eval.every", 0]
HINTING = """
def score(response, problem):
    letters = sum(c.isascii() and c.isalpha() for c in response) / problem["tokens"]
    said = {"correct": letters > 0.5, "feedback": "Letters!" * (letters < 0.5)}
    return {"letters": letters, "short": -len(response), **said}
"""
EXAMPLE = ROOT / "examples" / "own_algorithm.py"


def reward(text):
    Path("reward.py").write_text(text)


def rollouts(step=1):
    return read_rows(RUN / "rollouts" / f"train-{step}.jsonl")


def by_group(rows):
    return [[row for row in rows if row["group"] == i] for i in range(rows[-1]["group"] + 1)]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "sdpo"])
def test_the_reward_rises_and_falls_if_the_advantage_is_flipped(train, monkeypatch, name, sign):
    keep = Batch.set_advantages
    monkeypatch.setattr(Batch, "set_advantages", lambda batch, values: keep(batch, sign * values))
    train("--algorithm.name", name, *LONG, *["--critic.lr", 1e-2] * (name == "ppo"))
    assert gain(RUN) > 0.3 if sign == 1 else gain(RUN) < -0.05


@pytest.mark.parametrize("loss", ["top_k", "sampled"])
def test_a_student_moves_toward_a_teacher_that_has_learned_and_so_gains_its_reward(train, loss):
    train(*LONG, "--out", "taught")
    flags = ["--teacher.model", "taught/model", "--teacher.loss", loss]
    flags += ["--teacher.demonstration", "none", "--teacher.feedback", "none"]
    train("--algorithm.name", "sdpo", *LONG, "--steps", 30, *flags)
    gaps = column("train/teacher_gap/unhinted")
    assert fmean(gaps[-3:]) < 0.5 * fmean(gaps[:3])
    assert gain(RUN) > 0.3
    assert set(column("train/hinted")) == {0}


@pytest.mark.parametrize("loss", ["top_k", "sampled"])
def test_a_student_moves_toward_itself_with_a_hint(train, loss):
    reward("def score(r, p):\n    return {'score': 0, 'feedback': 'No.'}")
    flags = ["--teacher.loss", loss, "--teacher.max-dissent", 1, "--optim.lr", 3e-3]
    _, err = train("--algorithm.name", "sdpo", *LONG, *flags)
    gaps = column("train/teacher_gap/hinted")
    assert fmean(gaps[-3:]) < 0.7 * fmean(gaps[:3])
    assert "nothing is learned" not in err


def test_the_critic_explains_more_of_the_variance_as_it_trains(train):
    flags = ["--optim.lr", 0, "--critic.lr", 3e-3, "--rollout.samples", 1, "--rollout.prompts", 24]
    reward("def score(r, p):\n    return int(p['answer']) % 2")
    train("--algorithm.name", "ppo", *LONG, *flags, "--steps", 40)
    explained = column("train/explained_variance")
    assert explained[0] == 0
    assert fmean(explained[-3:]) > 0.5


@pytest.mark.parametrize("flags", [[], ["--algorithm.kl-in", "reward", "--algorithm.name", "rloo"]])
def test_a_kl_term_alone_pulls_the_policy_toward_the_reference(train, flags):
    flags = [*LONG, "--algorithm.kl", 1e-3, "--optim.lr", 2e-3, "--optim.betas", "0,0.5", *flags]
    train(*flags, "--steps", 10)
    reward("def score(r, p):\n    return 0")
    train(*flags, "--steps", 30, "--accept-changes")
    kl = column("train/kl")
    assert kl[0] == pytest.approx(0, abs=1e-6)
    assert fmean(kl[-3:]) < 0.6 * fmean(kl[10:13])


def test_the_entropy_bonus_alone_raises_the_entropy(train):
    train(*LONG, "--steps", 8, "--algorithm.entropy", 1, "--algorithm.policy-weight", 0)
    assert column("train/entropy")[-1] > column("train/entropy")[0] + 0.3


FORMAT_CREDIT = """
def score(r, p):
    right = sum(c.isascii() and c.isalpha() for c in r) / p["tokens"] > 0.3
    return {"accuracy": float(right), "format": len(r) % 3}
"""


@pytest.mark.parametrize("name", ["maxrl", "passk"])
def test_maxrl_and_passk_learn_from_correctness_alone(train, name):
    reward(FORMAT_CREDIT)
    train("--algorithm.name", name, *LONG)
    ks = column("train/k")
    assert ks == ([4] * 5 + [3] * 5 + [2] * 5 + [1] * 5 if name == "passk" else [None] * 20)
    for step in (1, 7):
        groups = by_group(rollouts(step))
        correct = torch.tensor([[float(row["correct"]) for row in rows] for rows in groups])
        k = ks[step - 1]
        wanted = ramet.passk_advantages(correct, k) if k else ramet.maxrl_advantages(correct)
        assert wanted.any()
        given = [row["advantage"] for rows in groups for row in rows]
        assert given == pytest.approx(wanted.flatten().tolist(), abs=1e-4)
    assert fmean(column("train/correct")[-3:]) > fmean(column("train/correct")[:3]) + 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["passk", "--algorithm.k", 5], "no subset of k differs"),
        (["passk", "--algorithm.k", 2, "--algorithm.final-k", 3], "k falls over the run"),
        (["maxrl", "--rollout.samples", 1], "compares the responses"),
        (["maxrl", "--algorithm.overlong", 0.2], "only whether a response is correct"),
        (["sft", "--algorithm.entropy-target", 1], "no entropy to hold"),
    ],
)
def test_what_maxrl_passk_or_an_entropy_target_cannot_do_is_refused(train, flags, message):
    assert message in train("--algorithm.name", *flags, expect=2)[1]


def test_k_reaches_its_final_value_in_a_short_run(train):
    assert "so it starts at 3" in train("--algorithm.name", "passk", "--steps", 2)[1]
    assert column("train/k") == [3, 1]


def test_resampling_under_maxrl_replaces_a_group_that_differs_only_in_format(train):
    reward("def score(r, p):\n    return {'accuracy': 0, 'format': len(r)}")
    train("--algorithm.name", "maxrl", "--algorithm.resample", 2, *ONE_STEP)
    assert column("train/replaced_groups") == [6]


def test_the_adaptive_bonus_acts_only_below_its_target_holds_entropy_up_and_resumes(train):
    train(*LONG, "--out", "plain")
    target = 0.8 * column("train/entropy", Path("plain"))[0]
    flags = [*LONG, "--algorithm.entropy-target", target, "--algorithm.entropy-rate", 0.1]
    train(*flags)
    weight, wanted = 0.0, []
    for entropy in column("train/entropy"):
        wanted.append(weight if entropy < target else 0)
        weight = max(0, weight + (0.1 if entropy < target else -0.1))
    assert column("train/entropy_weight") == pytest.approx(wanted)
    assert [loss is not None for loss in column("train/loss/entropy")] == [w > 1e-9 for w in wanted]
    assert column("train/entropy")[-1] > column("train/entropy", Path("plain"))[-1] + 0.3
    train(*flags, "--out", "resumed", "--steps", wanted.index(max(wanted)))
    train(*flags, "--out", "resumed")
    assert contents(Path("resumed")) == contents(RUN)


def test_a_token_budget_ends_the_run_with_an_evaluation_and_holds_across_a_resume(train):
    flags = ["--rollout.token-budget", 250, "--eval.every", 50]
    assert "before rollout.token_budget is spent" in train(*flags, "--steps", 2)[1]
    train(*flags, "--steps", 50)
    tokens = column("tokens/completion")
    assert sum(tokens[:-1]) < 250 <= sum(tokens)
    assert column("eval/reward")[-1] is not None
    assert "raise the budget with --accept-changes" in train(*flags, "--steps", 50)[1]
    train(*flags, "--steps", 60)
    assert column("tokens/completion") == tokens
    train(*flags, "--steps", 60, "--rollout.token-budget", 400, "--accept-changes")
    assert sum(column("tokens/completion")) >= 400


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_the_reference_is_the_policy_after_the_warm_start_without_dropout(train, name, precision):
    save_tiny("dropping", "gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    flags = ["--warmstart.steps", 2, "--warmstart.lr", 0.01, "--precision", precision]
    train(
        "--model", "dropping", "--algorithm.name", name, "--algorithm.kl", 0.1, *flags, "--steps", 2
    )
    first, second = column("train/kl")
    assert first == pytest.approx(0, abs=1e-6)
    assert abs(second) > 1e-3


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        (["--algorithm.name", "grpo"], []),
        (
            ["--algorithm.name", "ppo", "--algorithm.kl", 0.1],
            ["critic", "critic_optimizer", "reference"],
        ),
        (["--algorithm.name", "sdpo", "--optim.epochs", 2], ["teacher"]),
        (["--algorithm.name", "sdpo", "--teacher.model", "live"], []),
        (["--algorithm.name", "dapo", "--lora.rank", 2, "--algorithm.kl", 0.1], ["reference"]),
        (["--algorithm.name", "ppo", "--lora.rank", 2], ["critic", "critic_optimizer"]),
    ],
)
def test_only_what_is_needed_is_kept_and_a_resume_has_it_all(train, flags, files):
    reward(HINTING)
    flags = [*flags, "--warmstart.steps", 1, "--warmstart.lr", 0.01, "--eval.every", 0]
    train(*flags, "--out", "whole")
    train(*flags, "--steps", 2)
    train(*flags)
    assert contents(RUN) == contents(Path("whole"))
    saved = {path.stem for path in RUN.glob("checkpoints/step-4/*.safetensors")}
    assert saved == {"model", "optimizer", *files}


def test_a_resume_cannot_conjure_up_a_critic(train):
    train("--steps", 1)
    assert "has no critic" in train("--algorithm.name", "ppo", "--accept-changes", expect=2)[1]


def test_the_average_teacher_follows_the_policy(train, llama):
    reward(HINTING)
    train("--algorithm.name", "sdpo", *ONE_STEP)
    start, step = load_file(Path(llama, "model.safetensors")), RUN / "checkpoints" / "step-1"
    student, teacher = (load_file(step / f"{name}.safetensors") for name in ("model", "teacher"))
    for name, weight in teacher.items():
        assert not torch.equal(student[name], start[name])
        torch.testing.assert_close(weight, 0.95 * start[name] + 0.05 * student[name])


@pytest.mark.parametrize("name", NAMES)
def test_rewards_that_are_missing_or_infinite_leave_all_finite(train, name):
    reward(
        "import itertools, math\n"
        "odd = itertools.cycle([math.inf, None, -math.inf, math.nan, 1, 1e300, 0])\n"
        "def score(r, p):\n    return {'accuracy': next(odd), 'b': next(odd), 'feedback': 'No.'}"
    )
    train("--algorithm.name", name, "--steps", 3, "--eval.every", 0, "--optim.minibatches", 2)
    assert column("train/skipped_updates") == [0] * 3
    assert min(column("train/grad_norm")) > 0
    for path in [RUN / "metrics.jsonl", *RUN.glob("rollouts/*")]:
        for line in path.read_text().splitlines():
            json.loads(line, parse_constant=pytest.fail)
    assert all(w.isfinite().all() for w in load_file(RUN / "model" / "model.safetensors").values())


@pytest.mark.parametrize("name", ["ppo", "gdpo", "sdpo", "dapo"])
@pytest.mark.parametrize("flags", [["--rollout.truncated", "mask"], ["--task.reward", "none.py:f"]])
def test_a_step_with_nothing_to_go_on_changes_nothing(train, llama, name, flags):
    Path("none.py").write_text("def f(r, p):\n    return None")
    flags = [*flags, "--task.max-failures", 1]
    train("--algorithm.name", name, *ONE_STEP, "--rollout.max-tokens", 1, *flags)
    before, after = (load_file(Path(p, "model.safetensors")) for p in (llama, RUN / "model"))
    assert all(torch.equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize("gate", ["off", "auto"])
def test_the_gate_keeps_a_wrong_short_answer_from_being_advantaged(train, gate):
    reward(
        "def score(r, p):\n"
        "    return {'accuracy': float(sum(r.encode()) % 3 == 0), 'length': 1 - p['tokens'] / 200}"
    )
    flags = ["--rollout.max-tokens", 200, "--rollout.samples", 12, "--algorithm.gate", gate]
    train("--algorithm.name", "gdpo", *ONE_STEP, *flags)
    wrong = [row for row in rollouts() if not row["correct"]]
    assert any(row["advantage"] > 0 for row in wrong) == (gate == "off")
    assert column("train/gated_out") == [None if gate == "off" else pytest.approx(len(wrong) / 36)]
    assert column("train/dead_groups/length") == [0]
    resolved = json.loads((RUN / "run.json").read_text())["resolved"]
    assert resolved["algorithm.gate"] == {"off": "off", "auto": "fixed"}[gate]


EARLY_RETURN = """
def score(r, p):
    if sum(r.encode()) % 12 and r != "{probe}":
        return {{"easy": len(r.encode()), "correct": False}}
    return {{"hard": 1, "easy": 0.5, "correct": True}}
"""


@pytest.mark.parametrize(
    ("probe", "flags"), [("I do not know.", []), ("", ["--algorithm.hard-reward", "hard"])]
)
def test_the_hard_reward_gates_even_in_a_step_in_which_no_verdict_names_it(train, probe, flags):
    reward(EARLY_RETURN.format(probe=probe))
    train(
        "--algorithm.name",
        "gdpo",
        "--steps",
        8,
        "--eval.every",
        0,
        "--task.weights.hard",
        9,
        *flags,
    )
    assert all(r["advantage"] <= 0 for s in range(1, 9) for r in rollouts(s) if not r["correct"])
    assert column("train/gated_out") == pytest.approx([1 - c for c in column("train/correct")])
    assert min(column("train/correct")) == 0 < max(column("train/correct"))


def test_failing_the_gate_does_not_pay_under_a_cost_with_a_negative_weight(train):
    reward("score = lambda r, p: {'accuracy': sum(r.encode()) % 2, 'cost': len(r.encode()) + 9}")
    train(
        "--algorithm.name", "gdpo", *ONE_STEP, "--task.weights.cost", -1.5, "--rollout.samples", 12
    )
    assert all(row["advantage"] < 0 for row in rollouts() if not row["correct"])


def test_the_gate_holds_nothing_back_where_its_reward_does_not_apply(train):
    reward("score = lambda r, p: {'accuracy': 0 if p['answer'] % 2 else None, 'b': len(r)}")
    train("--algorithm.name", "gdpo", *ONE_STEP, "--rollout.prompts", 6)
    advantaged = {row["rewards"]["accuracy"] for row in rollouts() if row["advantage"]}
    assert (advantaged, {row["correct"] for row in rollouts()}) == ({None}, {False, None})


def test_dapo_replaces_groups_of_equal_rewards_up_to_its_bound(train, monkeypatch):
    reward("def score(r, p):\n    return sum(r.encode()) * (p['answer'] % 3 == 0)")
    trained, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *a: trained.append(a[2]) or step(*a))
    train("--algorithm.name", "dapo", "--algorithm.resample", 2, "--eval.every", 0)
    for number, groups in enumerate(trained, 1):
        saved = by_group(rollouts(number))
        replaced = [group for group in saved if group[0]["masked"]]
        assert len(groups) - len(replaced) == 3
        assert len(replaced) == (column("train/replaced_groups")[number - 1] or 0) <= 6
        assert all(row["reward"] == row["advantage"] == 0 for group in replaced for row in group)
    assert fmean(len(groups) for groups in trained) > 5
    reward("def score(r, p):\n    return 1")
    train("--algorithm.name", "dapo", *ONE_STEP, "--out", "dead")
    assert column("train/replaced_groups", Path("dead")) == [9]


def teacher_adds(row):
    """What the teacher's prompt has beyond the student's, which must otherwise be the same."""
    start, end = row["prompt"].rsplit("<eos>", 1)
    prompt = row["teacher_prompt"]
    assert prompt.startswith(start)
    assert prompt.endswith("<eos>" + end)
    return prompt[len(start) : -len("<eos>" + end)]


TEMPLATES = [
    *("--algorithm.name", "sdpo", *ONE_STEP, "--rollout.prompts", 12, "--task.system", "Be good."),
    *(
        "--teacher.demonstration-template",
        "D({demonstration})",
        "--task.reply-prefix",
        "<think>a</think>",
    ),
    *("--teacher.feedback-template", "F({feedback})", "--teacher.request-template", "Go"),
]
GRADED = """
def score(r, p):
    n = sum(r.encode())
    return {"score": float(n % 4 == 0), "feedback": f"n={n}" * (n % 4 == 1)}
"""


def test_a_sibling_is_shown_without_its_thinking_or_else_the_feedback(train):
    reward(GRADED)
    train(*TEMPLATES)
    kinds = set()
    for group in by_group(rollouts()):
        for row in group:
            others = [r["response"] for r in group if r["correct"] and r is not row]
            shown = [
                text.rpartition("</think>")[2].partition("<think>")[0].strip() for text in others
            ]
            if shown:
                assert teacher_adds(row) == f"D({shown[0]})Go"
            elif row["feedback"]:
                assert teacher_adds(row) == f"F({row['feedback']})Go"
            else:
                assert "teacher_prompt" not in row
            kinds.add("sibling" if shown else bool(row["feedback"]))
    assert len(kinds) == 3
    assert column("train/hinted") == [
        pytest.approx(fmean("teacher_prompt" in r for r in rollouts()))
    ]


@pytest.mark.parametrize("lone", [False, True])
def test_a_correct_response_sees_itself_and_the_column(train, lone):
    reward(GRADED)
    rows = [{"question": f"{i}?", "notes": {"why": f"{{feedback}} {i}"}} for i in range(15)]
    write_rows(Path("rows.jsonl"), rows)
    flags = ["--teacher.demonstration", "own", "--teacher.feedback", "notes.why"]
    train(*TEMPLATES, *flags, "--teacher.lone-turn", lone, "--teacher.model", "live")
    for row in rollouts():
        why = rows[int(row["problem"].split(":")[1]) - 1]["notes"]["why"]
        if lone and row["correct"]:
            row["prompt"] = row["prompt"].replace("[system]Be good.<eos>", "")
        assert teacher_adds(row) == f"D({row['response'].strip()})F({why})Go" * row["correct"]
    assert column("train/teacher_gap/unhinted") == [0]
    assert column("train/teacher_gap/hinted")[0] > 1


@pytest.mark.parametrize("teacher", ["live", "ema"])
def test_a_self_teacher_without_a_hint_teaches_nothing_not_even_rounding_errors(train, teacher):
    reward("def score(r, p):\n    return 0")
    flags = [
        "--teacher.demonstration",
        "own",
        "--teacher.model",
        teacher,
        "--rollout.temperature",
        0.6,
    ]
    _, err = train("--algorithm.name", "sdpo", *flags, "--teacher.loss", "sampled")
    assert column("train/grad_norm") == [0] * 4
    assert "nothing is learned" in err


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("User: 1?", "\nAssistant: So\n<think>"),
        (
            "<|im_start|>system\nHi<|im_end|><|im_start|>user\n1?",
            "<|im_end|><|im_start|>assistant\n",
        ),
        ("[INST] 1? ", "[/INST]"),
    ],
)
def test_a_hint_goes_inside_a_prompt_that_is_already_rendered(train, start, end):
    reward("def score(r, p):\n    return {'score': 0, 'feedback': 'No'}")
    write_rows(Path("rows.jsonl"), [{"question": start + end}])
    train(*TEMPLATES, "--task.holdout", 0, "--rollout.prompts", 1)
    assert rollouts()[0]["teacher_prompt"] == f"<bos>{start}F(No)Go{end}"


def test_a_hint_that_the_teacher_cannot_read_is_left_out_with_a_warning(train):
    reward("def score(r, p):\n    return {'score': 0, 'feedback': 'No' * 300}")
    assert train("--algorithm.name", "sdpo")[1].count("get no hint") == 1
    assert column("train/hinted") == [0] * 4


def test_evaluation_never_runs_the_teacher(train):
    reward(HINTING)
    train("--algorithm.name", "sdpo", "--steps", 1)
    assert not any("teacher_prompt" in row for row in read_rows(RUN / "rollouts" / "eval-1.jsonl"))


@pytest.mark.parametrize(
    "flags",
    [
        ["--algorithm.advantage", f"{EXAMPLE}:above_median"],
        ["--algorithm.loss", f"{EXAMPLE}:soft_clip", "--optim.minibatches", 2],
    ],
)
def test_the_examples_own_advantage_and_loss_learn(train, flags):
    train(*LONG, *flags)
    assert gain(RUN) > 0.3


def test_an_own_loss_is_given_rollouts_without_advantage_and_is_watched_for_changes(train, llama):
    reward("def score(r, p):\n    return 0")
    Path("own.py").write_text("def loss(logprobs, old, advantages, mask):\n    return -logprobs")
    train("--algorithm.loss", "own.py:loss", *ONE_STEP)
    assert column("train/loss")[0] == pytest.approx(column("train/entropy")[0], rel=0.2)
    Path("own.py").write_text("def loss(logprobs, old, advantages, mask):\n    return logprobs")
    assert "contents of algorithm.loss" in train("--algorithm.loss", "own.py:loss", expect=2)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((["--algorithm.name", n, "--rollout.samples", 1], "2 or more") for n in ("gdpo", "dapo")),
        (["--algorithm.name", "sdpo", "--rollout.samples", 1], "no response has a sibling"),
        (["--algorithm.name", "gdpo", "--algorithm.gate", "fixed"], "'score' is the only reward"),
        (["--algorithm.name", "gdpo", "--algorithm.overlong", 0.1], "gdpo has no such sum"),
        (["--algorithm.name", "sdpo", "--teacher.model", "other"], "another vocabulary"),
        (
            ["--algorithm.name", "sdpo", "--teacher.model", "narrow", "--model", "wide"],
            "scores 261",
        ),
        (["--algorithm.name", "sdpo", "--teacher.model", "./absent"], "teacher.model is"),
        (["--algorithm.name", "sdpo", "--teacher.feedback", "anser"], "Did you mean 'answer'?"),
        (["--algorithm.name", "sdpo", "--algorithm.policy-weight", 1], "leaves none"),
        (
            [
                "--algorithm.name",
                "sdpo",
                "--teacher.feedback",
                "none",
                "--teacher.demonstration",
                "none",
            ],
            "nothing to teach itself",
        ),
        (["--teacher.feedback-template", "{fedback}"], "must hold {feedback}"),
        (["--algorithm.policy-weight", 0], "Every term"),
        (
            ["--algorithm.name", "ppo", "--algorithm.policy-weight", 0, "--algorithm.entropy", 1],
            "A critic would be",
        ),
        (["--algorithm.name", "sdpo", "--teacher.model", "brief"], "reads 16 at most"),
        (["--algorithm.name", "gdpo", "--algorithm.hard-reward", "scor"], "Did you mean 'score'?"),
        (["--algorithm.name", "reinforce"], "'grpo', 'ppo'"),
        (["--algorithm.loss", "clip"], "Did you mean 'clipped'?"),
        (["--algorithm.advantage", "own.py:scalar"], "[groups, samples]"),
        (["--algorithm.advantage", "own.py:unguarded"], "not finite for the rewards [0.0, 0.0"),
        (["--algorithm.loss", "own.py:scalar"], "[sequences, tokens]"),
        (["--algorithm.loss", "own.py:unguarded"], "has the parameter"),
        (["--algorithm.loss", "own.py:constant"], "no gradient"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_before_the_weights_load(
    train, flags, message
):
    Path("own.py").write_text(
        "scalar = lambda x, *_: x.mean()\nunguarded = lambda r: r / r.std(1, keepdim=True)\n"
        "constant = lambda logprobs, old, *_: old"
    )
    if "--teacher.model" in flags:
        save_tiny("narrow")
        save_tiny("brief", max_position_embeddings=16)
        save_tiny("wide", vocab_size=320)
        other = make_tokenizer(TEMPLATE, reverse=True)
        other.save_pretrained(save_tiny("other"))
    _, err = train(*flags, expect=2)
    assert message in err
    assert "Loading" not in err
    assert not RUN.exists()


def test_settings_without_effect_are_pointed_out(train):
    flags = ["--critic.gamma", 0.5, "--teacher.rate", 0.5, "--algorithm.gate", "fixed"]
    flags += ["--algorithm.loss", "cispo", "--algorithm.clip-low", 0.1, "--algorithm.clip-high", 1]
    _, err = train(*flags, "--algorithm.kl", 0.1, "--algorithm.kl-estimator", "k1", "--steps", 0)
    assert err.count("has no effect") == 4
    assert "k1's gradient is 0 on average" in err
    quiet = ["--algorithm.name", "gdpo", "--steps", 0, "--eval.every", 0, "--out", "quiet"]
    assert "Warning" not in train(*quiet)[1]


@pytest.mark.parametrize("delayed", [False, True])
def test_the_test_beds_episode_pays_for_each_right_digit(delayed):
    code, game = make_code(), Digits(delayed)
    word = game.reset({}, 3).removesuffix("=")
    steps = [game.step("x" if turn == 1 else code[letter]) for turn, letter in enumerate(word)]
    paid = [0, 0, 0, 0, 0, 5] if delayed else [1, 0, 1, 1, 1, 1]
    assert [6 * step.reward for step in steps] == pytest.approx(paid)
    assert [(step.done, step.correct) for step in steps] == [(False, False)] * 5 + [(True, False)]


FRAGILE = """
import ramet

class Game(ramet.Environment):
    def reset(self, problem, seed):
        return "Go."

    def step(self, reply):
        number = sum(reply.encode())
        if number % 7 == 0:
            raise ValueError("broken")
        return ramet.Step("On.", reward=number % 3, done=number % 5 == 0)
"""


def test_a_run_credits_its_saved_turns_and_an_episode_that_breaks_gains_nothing(train):
    Path("game.py").write_text(FRAGILE)
    flags = ["--task.environment", "game.py:Game", "--task.prompt", "auto", "--task.reward", "[]"]
    flags += ["--rollout.max-turns", 3, "--rollout.max-turn-tokens", 2, "--task.max-failures", 1]
    flags += ["--task.weights.environment", 2, "--rollout.samples", 8]
    train("--algorithm.name", "rloo", "--algorithm.credit", "turn", *flags, *ONE_STEP)
    for group in by_group(rollouts()):
        for row in group:
            for turn, advantage in enumerate(row["turn_advantages"]):
                others = (other["turn_rewards"][turn:] for other in group if other is not row)
                baseline = fmean([sum(rest) for rest in others if rest] or [0])
                wanted = sum(row["turn_rewards"][turn:]) - baseline
                assert advantage == pytest.approx(wanted, abs=1e-5)
    broken = [row for row in rollouts() if row.get("failure")]
    assert any(row["turns"] > 1 for row in broken)
    assert all(advantage <= 0 for row in broken for advantage in row["turn_advantages"])
    assert {reward for row in rollouts() for reward in row["turn_rewards"]} >= {0, 2, 4}
