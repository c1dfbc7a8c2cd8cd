"""The prompt bandit and the curriculum: in simulation, and recomputed from saved rollouts."""

import json
import math
import random
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import pytest
from helpers import ROOT
from helpers.runs import RUN, column, contents
from helpers.tiny import read_rows, write_rows
from hypothesis import given
from hypothesis import strategies as st

import ramet
from ramet.curriculum.bandit import RoundRobin
from ramet.models.policy import Policy

FAMILIES = ["default", "verify", "decompose", "equation_first"]
BOTH = ["--prompting.mode", "adaptive", "--curriculum.objective", "advantage"]
EXAMPLE = ROOT / "examples" / "own_sampler.py"
UNEVEN = """
def score(response, problem):
    luck = sum(response.encode()) % 10
    return None if luck == 9 else float(luck < 3 * problem["meta"]["level"])
"""


def outcomes(sampler, chances, rng, step=0):
    """A step of 16 prompts x 8 samples, with GRPO's advantages on a 0/1 reward."""
    found = []
    for number, choice in enumerate(sampler.draw(16), 16 * step):
        rewards = [float(rng.random() < chances[choice]) for _ in range(8)]
        sizes = [abs(r - fmean(rewards)) / (stdev(rewards) + 1e-6) for r in rewards]
        found.append(ramet.Outcome(choice, number, rewards, [r > 0 for r in rewards], sizes))
    return found


def softmax(values, temperature):
    powers = {name: math.exp(value / temperature) for name, value in values.items()}
    return {name: power / sum(powers.values()) for name, power in powers.items()}


def floored(shares, floor):
    above = {name: max(share - floor, 0) for name, share in shares.items()}
    return {n: floor + (1 - len(above) * floor) * a / sum(above.values()) for n, a in above.items()}


def assert_follows(counts, expected):
    """Within four standard deviations of what the weights lead one to expect."""
    for name, mean in expected.items():
        assert abs(counts[name] - mean) < 4 * math.sqrt(mean), (counts, expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_bandit_follows_a_swap_of_the_best_family_within_30_steps(seed):
    def best_after_the_swap(decay):
        bandit, rng = ramet.PromptBandit("abcd", decay=decay, seed=seed), random.Random(seed)
        for _ in range(100):
            bandit.observe(outcomes(bandit, [0.6, 0.2, 0.2, 0.2], rng))
        assert bandit.probabilities()["a"] > 0.5
        for _ in range(30):
            bandit.observe(outcomes(bandit, [0.2, 0.6, 0.2, 0.2], rng))
        return max("abcd", key=bandit.probabilities().get)

    assert (best_after_the_swap(0.95), best_after_the_swap(1)) == ("b", "a")


def test_the_advantage_signal_leaves_a_family_that_is_already_solved():
    for signal, best in [("success", "solved"), ("advantage", "open")]:
        bandit, rng = ramet.PromptBandit(["solved", "open"], signal=signal), random.Random(0)
        for _ in range(20):
            bandit.observe(outcomes(bandit, [1, 0.5], rng))
        assert bandit.probabilities()[best] > 0.8


@pytest.mark.parametrize("families", [2, 3, 4])
def test_mixed_takes_each_family_in_turn_and_ties_none_to_a_place(families):
    drawn = RoundRobin("abcd"[:families]).draw(4800)
    assert all(len(set(drawn[i : i + families])) == families for i in range(0, 4800, families))
    for period in range(1, 65):
        assert all(len(set(drawn[place::period])) > 1 for place in range(period))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("delay", [0, 5])
def test_the_curriculum_goes_where_the_signal_is_and_moves_on_once_that_is_mastered(seed, delay):
    """With a delay, each prompt's outcome is up to that many steps late, and so out of order."""
    curriculum, rng = ramet.Curriculum("abcd", temperature=0.1, seed=seed), random.Random(seed)
    arrivals, step = {}, 0
    for chances, best in [([0.5, 0, 1, 0], "a"), ([1, 0.5, 1, 0], "b")]:
        for _ in range(40):
            for outcome in outcomes(curriculum, chances, rng, step):
                arrivals.setdefault(step + rng.randint(0, delay), []).append(outcome)
            curriculum.observe(arrivals.pop(step, []))
            assert min(curriculum.weights().values()) >= 0.02
            step += 1
        assert curriculum.weights()[best] > 0.85


def test_progress_goes_to_the_category_that_improves_and_then_to_the_next():
    curriculum, number = ramet.Curriculum("abc", objective="progress", temperature=0.01), 0
    for step in range(80):
        means = [min(step / 30, 1), min(max(step - 50, 0) / 30, 1), 0.9]
        drawn = list(enumerate(curriculum.draw(32), number))
        curriculum.observe([ramet.Outcome(choice, n, [means[choice]]) for n, choice in drawn])
        number += 32
        if step in (29, 79):
            assert curriculum.weights()["a" if step == 29 else "b"] > 0.85


@pytest.mark.parametrize("objective", ["advantage", "progress"])
@pytest.mark.parametrize("gain", [0, 0.02])
def test_by_default_the_one_learnable_category_of_six_is_favoured_at_any_scale(objective, gain):
    def weights(scale):
        curriculum, rng = ramet.Curriculum("abcdef", objective=objective), random.Random(0)
        for step in range(30):
            scaled = [
                replace(
                    outcome,
                    rewards=[scale * reward for reward in outcome.rewards],
                    abs_advantages=[scale * size for size in outcome.abs_advantages],
                )
                for outcome in outcomes(curriculum, [0.1 + gain * step, 1, 0, 0, 0, 0], rng, step)
            ]
            curriculum.observe(scaled)
            yield curriculum.weights()["a"]

    plain = list(weights(1))
    assert fmean(plain[10:]) > 0.65
    assert list(weights(2**-20)) == list(weights(2**20)) == plain


@pytest.mark.parametrize("seed", range(3))
def test_by_default_categories_that_are_alike_stay_alike(seed):
    curriculum, rng, drawn = ramet.Curriculum("abcdef", seed=seed), random.Random(seed), Counter()
    for step in range(40):
        step_outcomes = outcomes(curriculum, [0.3] * 6, rng, step)
        drawn.update(outcome.choice for outcome in step_outcomes)
        curriculum.observe(step_outcomes)
    assert 640 / 12 < min(drawn.values()) <= max(drawn.values()) < 640 / 3


@pytest.mark.parametrize("small", [1, 60])
def test_by_default_small_categories_start_at_their_share_and_gain_only_by_their_signal(small):
    categories = [i // 10 if i < 10 * small else "large" for i in range(1000)]
    curriculum, rng = ramet.Curriculum(categories), random.Random(0)
    assert curriculum.weights() == pytest.approx(
        {str(name): count / 1000 for name, count in Counter(categories).items()}
    )
    assert_follows(Counter(index < 10 for index in curriculum.draw(2000)), {True: 20})
    for step in range(150):
        curriculum.observe(outcomes(curriculum, [0.5] * 10 + [0] * 990, rng, step))
    assert curriculum.weights()["0"] > 0.3


def test_a_response_of_unknown_correctness_is_left_out_of_a_familys_rate():
    bandit = ramet.PromptBandit("a", prior_successes=0, prior_rollouts=1)
    bandit.observe([ramet.Outcome(0, 0, correct=[True, None, None, False])])
    assert (bandit.metrics()["a/count"], bandit.metrics()["a/rate"]) == (2, 1 / 3)


def test_progress_that_is_reported_out_of_order_keeps_its_sign():
    curriculum = ramet.Curriculum("a", objective="progress", rate=1)
    signals = []
    for number, reward in [(0, 0.1), (2, 0.5), (1, 0.2), (3, 0.6)]:
        curriculum.observe([ramet.Outcome(0, number, [reward, None])])
        signals.append(curriculum.metrics()["a/q"])
    assert signals == pytest.approx([0, 0.4, 0.3, 0.1])


def test_the_classic_first_signal_and_decay():
    options = {"objective": "progress", "first_signal": "mean", "undrawn": "decay"}
    curriculum = ramet.Curriculum("ab", **options)
    curriculum.observe([ramet.Outcome(0, 0, [0.8])])
    curriculum.observe([ramet.Outcome(1, 1, [0.5])])
    found = curriculum.metrics()
    assert (found["a/q"], found["b/q"], found["a/updates"]) == pytest.approx((0.072, 0.05, 1))


@given(
    st.lists(st.floats(0, 1e38), min_size=1, max_size=8),
    st.floats(1e-300, 10),
    st.floats(0, 1),
    st.sampled_from(["refill", "epoch", "replace"]),
)
def test_weights_sum_to_one_and_keep_the_floor(signals, temperature, floor, draw):
    count = len(signals)
    curriculum = ramet.Curriculum(range(count), temperature=temperature, floor=floor, draw=draw)
    curriculum.observe([ramet.Outcome(i, i, abs_advantages=[s]) for i, s in enumerate(signals)])
    assert sum(curriculum.weights().values()) == pytest.approx(1)
    assert min(curriculum.weights().values()) >= min(floor, 1 / count)
    assert len(curriculum.draw(20)) == 20


def leaning(draw):
    """Five problems in `a`, which has most of the weight, and twenty in `b`."""
    curriculum = ramet.Curriculum("a" * 5 + "b" * 20, shares="equal", temperature=0.05, draw=draw)
    curriculum.observe([ramet.Outcome(0, 0, abs_advantages=[1])])
    return curriculum


@pytest.mark.parametrize("draw", ["refill", "replace"])
def test_draws_follow_the_weights_and_a_queue_is_emptied_before_it_refills(draw):
    curriculum = leaning(draw)
    drawn = curriculum.draw(4000)
    expected = {name: 4000 * weight for name, weight in curriculum.weights().items()}
    assert_follows(Counter("ab"[index >= 5] for index in drawn), expected)
    small = [index for index in drawn if index < 5]
    rounds = [tuple(small[i : i + 5]) for i in range(0, 500, 5)]
    assert all(len(set(own)) == 5 for own in rounds) == (draw == "refill")
    assert len(set(rounds)) > 50


def test_by_epoch_the_weights_only_reorder():
    curriculum = leaning("epoch")
    drawn = [index for _ in range(100) for index in curriculum.draw(7)]
    epochs = [drawn[i : i + 25] for i in range(0, 700, 25)]
    assert all(sorted(epoch) == list(range(25)) for epoch in epochs)
    assert fmean(index < 5 for epoch in epochs for index in epoch[:5]) > 0.75


@pytest.mark.parametrize(
    "make",
    [
        lambda: ramet.PromptBandit("abcd"),
        *(
            lambda d=d: ramet.Curriculum([None, "a", "a", "b"], objective="progress", draw=d)
            for d in ("refill", "epoch", "replace")
        ),
    ],
)
def test_a_state_that_went_through_json_goes_on_the_same(make):
    first, second = make(), make()
    for step in range(3):
        first.observe(outcomes(first, [0.1, 0.5, 0.5, 0.9], random.Random(step), step))
    first.draw(3)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for sampler in (first, second):
        sampler.observe(outcomes(sampler, [0.5] * 4, random.Random(9), 9))
    assert (first.draw(50), first.metrics()) == (second.draw(50), second.metrics())


@pytest.fixture
def levelled(train):
    rows = [{"question": f"{i}+1?", "answer": 1, "meta": {"level": i % 3}} for i in range(30)]
    write_rows(Path("rows.jsonl"), rows)
    Path("reward.py").write_text(UNEVEN)
    return lambda *flags, **options: train("--curriculum.category", "meta.level", *flags, **options)


@pytest.mark.parametrize(
    ("algorithm", "signal", "objective"),
    [
        ("grpo", "success", "advantage"),
        ("ppo", "advantage", "advantage"),
        ("dapo", "success", "progress"),
    ],
)
def test_all_that_is_logged_can_be_recomputed_from_the_rollouts(
    levelled, algorithm, signal, objective
):
    flags = [
        "--algorithm.name",
        algorithm,
        "--prompting.signal",
        signal,
        "--prompting.temperature",
        0.05,
    ]
    flags += ["--curriculum.objective", objective, "--curriculum.temperature", 0.05]
    flags += ["--curriculum.shares", "equal", "--curriculum.floor", 0.02]
    levelled(*BOTH, *flags, "--steps", 12, "--eval.every", 0, "--rollout.prompts", 12)
    wins, tries = dict.fromkeys(FAMILIES, 0), dict.fromkeys(FAMILIES, 0)
    q, updates, previous = dict.fromkeys("012", 0), Counter(), {}
    shares = dict.fromkeys(FAMILIES, 1 / 4) | dict.fromkeys("012", 1 / 3)
    drawn, expected = Counter(), Counter()
    for step, logged in enumerate(read_rows(RUN / "metrics.jsonl")[1:], 1):
        rows = read_rows(RUN / "rollouts" / f"train-{step}.jsonl")
        groups = [rows[i : i + 4] for i in range(0, len(rows), 4)]
        assert all(len({(r["family"], r["prompt"]) for r in group}) == 1 for group in groups)
        drawn.update(group[0][key] for group in groups for key in ("family", "category"))
        expected.update({name: share * len(groups) for name, share in shares.items()})
        for name in FAMILIES:
            key = "correct" if signal == "success" else "abs_advantage"
            own = [r[key] for r in rows if r["family"] == name and r[key] is not None]
            wins[name], tries[name] = 0.95 * wins[name] + sum(own), 0.95 * tries[name] + len(own)
        for name in q:
            key = "abs_advantage" if objective == "advantage" else "reward"
            own = [
                [r[key] for r in g if r[key] is not None]
                for g in groups
                if g[0]["category"] == name
            ]
            if any(own):
                mean = fmean(fmean(values) for values in own if values)
                change = mean - previous.get(name, mean) if objective == "progress" else mean
                q[name], previous[name] = 0.9 * q[name] + 0.1 * change, mean
                updates[name] += 1
                verdicts = [r["correct"] for r in rows if r["category"] == name]
                right = fmean(verdict for verdict in verdicts if verdict is not None)
                assert logged[f"train/category/{name}/correct"] == pytest.approx(right)
        rates = {name: (wins[name] + 0.25) / (tries[name] + 1) for name in FAMILIES}
        shares = softmax(rates, 0.05) | floored(softmax(q, 0.05), 0.02)
        wanted = {}
        for name in FAMILIES:
            figures = {"count": tries[name], "rate": rates[name], "prob": shares[name]}
            wanted |= {f"prompting/{name}/{key}": value for key, value in figures.items()}
        for name in q:
            figures = {"q": q[name], "weight": shares[name], "updates": updates[name]}
            wanted |= {f"curriculum/{name}/{key}": value for key, value in figures.items()}
        found = {k: v for k, v in logged.items() if k.startswith(("prompting/", "curriculum/"))}
        assert found == pytest.approx(wanted)
    assert_follows(drawn, expected)
    assert algorithm != "grpo" or drawn["0"] < 0.3 * drawn["2"]


@pytest.mark.parametrize(
    "flags",
    [
        BOTH,
        [
            "--prompting.mode",
            "mixed",
            "--curriculum.objective",
            "progress",
            "--curriculum.draw",
            "epoch",
        ],
        ["--curriculum.sampler", f"{EXAMPLE}:Frontier"],
    ],
)
def test_both_samplers_are_in_the_checkpoints(levelled, flags):
    flags = [*flags, "--eval.every", 0, "--steps", 6]
    levelled(*flags, "--out", "whole")
    levelled(*flags, "--steps", 3)
    levelled(*flags)
    assert contents(RUN) == contents(Path("whole"))
    assert any(key.startswith("curriculum/") for key in read_rows(RUN / "metrics.jsonl")[-1])


def test_a_group_still_reads_its_prompt_once(levelled, monkeypatch):
    read, hidden = [], Policy.hidden
    monkeypatch.setattr(
        Policy, "hidden", lambda p, i: read.append(i.token_ids.numel()) or hidden(p, i)
    )
    levelled("--steps", 0, "--eval.every", 0, "--out", "loading")
    loading = sum(read)
    levelled(*BOTH, "--steps", 1, "--eval.every", 0, "--rollout.samples", 16)
    tokens = column("tokens/prompt")[0] + column("tokens/completion")[0]
    assert sum(read) - 2 * loading <= 2 * tokens  # Once to generate, and once to train.


def test_own_families_and_the_evaluation_of_each_apart(train, command):
    flags = [
        "--prompting.families",
        "brief=Be brief, and right.",
        "--prompting.use",
        "brief,verify",
    ]
    out, _ = train(
        "--prompting.mode", "mixed", *flags, "--eval.families", "default", "brief", "--steps", 2
    )
    rows = read_rows(RUN / "rollouts" / "train-1.jsonl") + read_rows(
        RUN / "rollouts" / "train-2.jsonl"
    )
    assert Counter(row["family"] for row in rows) == {"brief": 12, "verify": 12}
    assert all(
        ("[user]Be brief, and right.\n" in r["prompt"]) == (r["family"] == "brief") for r in rows
    )
    assert {row["family"] for row in read_rows(RUN / "rollouts" / "eval-2.jsonl")} == {"default"}
    apart = read_rows(RUN / "rollouts" / "family" / "brief" / "eval-2.jsonl")
    assert all("Be brief" in row["prompt"] for row in apart)
    assert column("eval/family/brief/reward")[-1] == pytest.approx(
        fmean(r["reward"] for r in apart)
    )
    assert column("eval/family/default/max@4") == column("eval/max@4")
    assert "pass@1, family brief" in out
    assert command("eval", "run", "--eval.families", "all")[1].count("pass@1, family") == 5


def test_a_family_reaches_a_prompt_that_is_already_rendered(train):
    write_rows(Path("rows.jsonl"), [{"question": f"User: {i}?\nAssistant: So"} for i in range(5)])
    train(
        "--prompting.mode",
        "mixed",
        "--prompting.use",
        "a",
        "--prompting.families.a",
        "Go",
        "--steps",
        1,
    )
    assert read_rows(RUN / "rollouts" / "train-1.jsonl")[0]["prompt"].endswith(
        "?\nGo\nAssistant: So"
    )


def categories(command, rows, *flags):
    write_rows(Path("rows.jsonl"), rows)
    code, out, err = command("data", "--task.train", "rows.jsonl", "--task.holdout", 0, *flags)
    assert code == 0, err
    return [json.loads(line)["category"] for line in out.splitlines()]


def test_categories_from_a_column_are_the_same_however_they_were_stored(command):
    values = [0, 3, 3.0, "3.0", " 3 ", "", None, math.nan, False, ["a", "b"]]
    rows = [{"question": f"{i}?", "answer": 1, "Hard Ness": v} for i, v in enumerate(values)]
    found = categories(command, rows, "--task.name", "gsm8k", "--curriculum.category", "hard_ness")
    assert found == ["0", "3", "3", "3", "3", None, None, None, "False", "a, b"]


def test_the_classes_in_verl_rows(command):
    def row(i, model=(), **extra):
        truth = {"ground_truth": {"numbers": [i, 1], "target": i + 1}, **dict(model)}
        prompt = [{"role": "user", "content": f"{i}?"}]
        return {
            "data_source": "countdown",
            "prompt": prompt,
            "reward_model": truth,
            "extra_info": extra,
        }

    rows = [row(1, {"task_id": "a_C3_7"}), row(2, {"task_id": "x"}, original_task_id="b_C9_1")]
    rows += [
        row(3, complexity_class="C1"),
        row(4, complexity_class=2),
        row(5, {"task_id": "a_C10_"}),
    ]
    assert categories(command, rows) == ["C3", "C9", "C1", "C2", None]
    assert categories(command, rows[4:]) == ["2"]  # With no class at all, the task's own.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--curriculum.category", "meta.levl"], "The columns are: question, answer, meta.level"),
        (["--curriculum.category", "meta"], "such as meta.level"),
        (["--prompting.use", "verfy"], f"The families are: {', '.join(FAMILIES)}"),
        (["--eval.families", "build_up"], "eval.families has 'build_up'"),
        (["--prompting.families", "a/b=c"], "cannot name a prompt family"),
        (
            ["--prompting.mode", "mixed", "--prompting.families.long", "word " * 200],
            "reads 512 at most",
        ),
        (["--curriculum.sampler", "reward.py:score"], "subclass of ramet.Sampler"),
        (["--curriculum.sampler", f"{EXAMPLE}:Frontier", *BOTH], "replaces the curriculum"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(levelled, flags, message):
    _, err = levelled(*flags, expect=2)
    assert message in err
    assert "Loading" not in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("draw = lambda self, count: [-1] * count", "whole numbers from 0 to 11"),
        ("draw = lambda self, count: [0]", "Return 3 whole numbers"),
        ("state_dict = lambda self: {1: object}", "cannot be saved: {1: <class"),
        ("metrics = lambda self: {'a': 'b'}", "a dict of numbers"),
        ("observe = lambda self, outcomes: 1 / 0", "ZeroDivisionError"),
        ("__init__ = lambda self: None", "made from (rows, categories, seed)"),
    ],
)
def test_a_mistake_in_an_own_sampler_is_explained(train, line, message):
    Path("own.py").write_text(f"{EXAMPLE.read_text()}\nclass Own(Frontier):\n    {line}")
    assert message in train("--curriculum.sampler", "own.py:Own", expect=2)[1]


@pytest.mark.parametrize(
    ("levels", "flags", "message"),
    [
        ([1] * 6, [], "has the category '1', so the curriculum has nothing to choose"),
        ([1, 2, None, ""], [], "2 training problems have no category, such as rows"),
        ([2, 3], [], "have no training problem, such as '1'. They are evaluated, and never drawn"),
        ([1, 2], ["--curriculum.floor", 0.5], "Set curriculum.floor below 0.5"),
    ],
)
def test_categories_that_leave_little_to_choose_get_a_warning(train, levels, flags, message):
    write_rows(Path("rows.jsonl"), [{"question": f"{i}?", "n": n} for i, n in enumerate(levels)])
    write_rows(Path("held.jsonl"), [{"question": "Why?", "n": 1}])
    flags = [*flags, "--curriculum.category", "n", "--task.eval", "held.jsonl", "--steps", 1]
    _, err = train(*BOTH, *flags)
    assert message in err
    assert (column("curriculum/(none)/weight") != [None]) == (None in levels)


def test_a_samplers_state_may_have_numbers_as_keys(train):
    Path("own.py").write_text(
        "import collections, ramet\n"
        "class Own(ramet.Sampler):\n"
        "    def __init__(self, *_): self.seen = collections.Counter()\n"
        "    def draw(self, count): return [self.seen[0] % 12] * count\n"
        "    def observe(self, outcomes): self.seen[0] += 1\n"
        "    def state_dict(self): return {'seen': self.seen}\n"
        "    def load_state_dict(self, state): self.seen = collections.Counter(state['seen'])"
    )
    for flags in (["--steps", 2], [], ["--out", "whole"]):
        train("--curriculum.sampler", "own.py:Own", *flags)
    assert contents(RUN, extended_at=2) == contents(Path("whole"))


@pytest.mark.parametrize(("setting", "weight"), [("share", 1 / 9001), ("arm", 1 / 9)])
def test_one_problem_without_a_category_is_drawn_at_its_share(setting, weight):
    weights = ramet.Curriculum(
        [None] + [i % 8 for i in range(9000)], shares="equal", uncategorised=setting
    ).weights()
    assert (weights["(none)"], sum(weights.values())) == pytest.approx((weight, 1))


def test_families_come_from_the_rows_or_word_the_whole_prompt(train):
    rows = [
        {
            "question": f"{i}?",
            "answer": i,
            "prompt_variants_json": json.dumps(
                {"a": f"A{i}", "b": [{"role": "user", "content": f"B{i}"}]}
            ),
        }
        for i in range(9)
    ]
    write_rows(Path("rows.jsonl"), rows)
    flags = ["--task.prompt", "auto", "--prompting.mode", "mixed", "--rollout.prompts", 4]
    train(*flags, "--prompting.families.c", "C{question}!", "--steps", 1)
    asked = {
        row["family"]: row["prompt"].split("[user]")[1]
        for row in read_rows(RUN / "rollouts/train-1.jsonl")
    }
    shapes = {family: re.sub(r"\d", "N", text)[:9] for family, text in asked.items()}
    assert shapes == {"default": "N?\nWork t", "a": "AN<eos>[a", "b": "BN<eos>[a", "c": "CN?!<eos>"}
