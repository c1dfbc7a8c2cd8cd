"""`ramet sample`: every row with its responses, and an output that trains as it is."""

import datetime
import json
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers.mixes import CODE, train_mix
from helpers.runs import ROWS
from helpers.tiny import make_tokenizer, read_rows, save_tiny, write_rows

import ramet
from ramet.inference.engine import Engine
from ramet.learner.learner import Learner
from ramet.rollout import stream
from ramet.rollout.worker import LocalRolloutWorker
from ramet.runs.sample_store import SampleStore
from ramet.trainer.validate import open_data

SETTINGS = """
model = "{model}"
task = {{ reward = "even.py:even", workers = 0, reply_prefix = "So:" }}
rollout = {{ max_tokens = 6, max_rows = 8, prompts = 2 }}
eval = {{ samples = 4 }}
"""
ADDED = ("responses", "rewards", "pass_rate", "verdicts")
INPUT = [{**row, "note": {"tags": [i, None]}, "completion": "gold"} for i, row in enumerate(ROWS)]


def even(response):
    return float(sum(response.encode()) % 2 == 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Many of its tokens end a reply, so some responses are whole and some are cut off."""
    ends = {"eos_token_id": [make_tokenizer().eos_token_id, *range(100, 160)]}
    return save_tiny(tmp_path_factory.mktemp("model"), generation=ends)


@pytest.fixture
def sample(command, model):
    write_rows(Path("in.jsonl"), INPUT)
    Path("even.py").write_text("def even(response): return float(sum(response.encode()) % 2 == 0)")
    Path("my.toml").write_text(SETTINGS.format(model=model))

    def run(*flags, source="my.toml", file="in.jsonl", out="out.jsonl", expect=0):
        code, _, err = command("sample", source, file, "--out", out, *flags)
        assert code == expect, err
        return err

    return run


@pytest.fixture
def submitted(monkeypatch):
    """The numbers of the requests that have been generated."""
    numbers, submit = [], LocalRolloutWorker.submit

    def recording(worker, requests, saved):
        numbers.extend(request.number for request in requests)
        submit(worker, requests, saved)

    monkeypatch.setattr(LocalRolloutWorker, "submit", recording)
    return numbers


@pytest.fixture
def taught(monkeypatch):
    """The trajectories that training has been given."""
    played, step = [], Learner.step

    def recording(learner, number, groups):
        played.extend(rollout.trajectory for group in groups for rollout in group.rollouts)
        return step(learner, number, groups)

    monkeypatch.setattr(Learner, "step", recording)
    return played


def output(name="out.jsonl"):
    return read_rows(Path(name))


def bare(row):
    return {name: cell for name, cell in row.items() if name not in ADDED}


def exemplary(row):
    pairs = zip(row["responses"], row["verdicts"], strict=True)
    return [text for text, verdict in pairs if even(text) and not verdict["truncated"]]


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_each_row_comes_out_whole_with_an_evaluations_responses(sample, model, engine):
    write_rows(Path("in.jsonl"), rows := [*INPUT, INPUT[0]])
    sample("--rollout.engine", engine)
    assert [*map(bare, output())] == rows
    evaluated = ramet.evaluate("my.toml", overrides={"model": model, "task.eval": "in.jsonl"})
    responses = [text for row in output() for text in row["responses"]]
    assert responses == [rollout["response"] for rollout in evaluated.stages[0].rollouts]
    assert output()[0]["responses"] != output()[-1]["responses"]
    for row in output():
        assert row["rewards"] == [*map(even, row["responses"])]
        assert row["pass_rate"] == fmean(row["rewards"])

    regraded = ramet.evaluate("out.jsonl", overrides={"task.reward": "even.py:even"})
    for result in (ramet.evaluate("out.jsonl"), regraded):
        for name in ("eval/pass@1", "eval/truncated", "eval/length"):
            assert result.metrics[name] == pytest.approx(evaluated.metrics[name])


def test_another_filter_generates_nothing(sample, submitted, command):
    sample()
    rows, submitted[:] = output(), []
    sample("--pass-rate", 0.25, 0.5)
    assert [] != output() == [row for row in rows if 0.25 <= row["pass_rate"] <= 0.5] != rows
    sample("--correct-only", out="correct.jsonl")
    expected = [(exemplary(row), row["pass_rate"]) for row in rows if exemplary(row)]
    assert [(row["responses"], row["pass_rate"]) for row in output("correct.jsonl")] == expected
    assert sum(len(texts) for texts, _ in expected) < sum(sum(row["rewards"]) for row in rows)
    assert "flatter" in command("eval", "correct.jsonl")[2]
    assert "leaves no row" in sample("--pass-rate", 0.1, 0.2, out="none.jsonl", expect=2)
    assert not Path("none.jsonl").exists()
    assert not submitted


def test_a_resume_ends_as_an_uninterrupted_run_does(sample, submitted, monkeypatch):
    sample(out="whole/out.jsonl")
    monkeypatch.setattr(stream, "ROUND_SECONDS", 0)
    add = SampleStore.add

    def add_and_stop(store, groups):
        add(store, groups)
        if len(store) >= 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SampleStore, "add", add_and_stop)
        assert "To resume: ramet sample" in sample(expect=130)
    assert not Path("out.jsonl").exists()
    [store] = Path(".ramet-samples").glob("*/responses.jsonl")
    saved = [row["number"] for row in read_rows(store)]
    store.write_bytes(store.read_bytes()[:-20])  # As a kill leaves it.

    assert "eval.samples was 4 and is now 3" in sample("--eval.samples", 3, expect=2)
    assert "the model has changed" in sample("--model", "scratch:1x32", expect=2)
    write_rows(Path("other.jsonl"), INPUT[::-1])
    assert "the data has changed" in sample(file="other.jsonl", expect=2)
    Path("other.py").write_text("def even(response): return 1.0")
    assert "code of task.reward has changed" in sample("--task.reward", "other.py:even", expect=2)
    submitted.clear()
    sample()
    assert sorted([*saved[:-1], *submitted]) == [*range(len(INPUT))]
    assert Path("out.jsonl").read_bytes() == Path("whole/out.jsonl").read_bytes()


def test_the_engine_stays_full_and_few_groups_are_open(sample, monkeypatch):
    write_rows(Path("in.jsonl"), [{"question": f"{i}?"} for i in range(60)])
    monkeypatch.setattr(stream, "ROUND_SECONDS", 0)
    requests, step, play, num_open = [], Engine.step, LocalRolloutWorker.play, []
    monkeypatch.setattr(Engine, "step", lambda e: requests.append(e._num_requests) or step(e))
    monkeypatch.setattr(
        LocalRolloutWorker, "play", lambda w, until: num_open.append(len(w.open)) or play(w, until)
    )
    sample()
    del requests[: requests.index(24)]  # The engine tests itself first.
    tail = requests[next(i for i, count in enumerate(requests) if count < 8) :]
    assert tail == sorted(tail, reverse=True)
    assert max(num_open) <= 30


def test_no_file_of_the_users_is_replaced(sample):
    before = Path("in.jsonl").read_bytes()
    assert "did not write it" in sample(out="in.jsonl", expect=2)
    assert Path("in.jsonl").read_bytes() == before
    sample()
    write_rows(Path("out.jsonl"), output()[:3])
    assert "edited" in sample(expect=2)
    assert len(output()) == 3
    Path("out.jsonl").unlink()
    sample("--eval.samples", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pass-rate", 0.9, 0.1], "lowest and then the highest"),
        (["--pass-rate", 10, 90], "from 0 to 1"),
        (["--rollout.samples", 2], "Set eval.samples"),
        (["--task.limit", 2], "Every row"),
        (["--out", "out.csv"], "should end in .jsonl or .parquet"),
        (["--task", "sums"], "There is no [tasks.sums]"),
        (["--eval.max-tokens", 600], "reads 512 at most"),
    ],
)
def test_a_mistake_is_refused_before_generation(sample, submitted, flags, message):
    assert message in sample(*flags, expect=2)
    assert not submitted


def test_only_ramets_own_columns_are_replaced(sample):
    write_rows(Path("theirs.jsonl"), [{"question": "1?", "rewards": "points"}])
    assert "line 1 has a column 'rewards'" in sample(file="theirs.jsonl", expect=2)
    sample()
    assert "sampled before" in sample("--eval.samples", 2, file="out.jsonl", out="again.jsonl")
    assert [*map(bare, output("again.jsonl"))] == INPUT
    assert {len(row["responses"]) for row in output("again.jsonl")} == {2}


def test_rows_that_cannot_be_used_keep_their_place(sample, command):
    rows = [ROWS[0], {"answer": 3}, {"question": "long " * 30, "answer": 1}, ROWS[1]]
    write_rows(Path("in.jsonl"), rows)
    assert "line 2" in sample(expect=2)
    sample("--task.skip-bad-rows", "true", "--rollout.max-prompt-tokens", 100)
    assert [*map(bare, output())] == rows
    assert [len(row["responses"]) for row in output()] == [4, 0, 0, 4]
    assert [row["pass_rate"] is None for row in output()] == [False, True, True, False]
    code, _, err = command("eval", "out.jsonl")
    assert code == 0
    assert "8 responses to 2 problems" in err


def test_a_failure_in_grading_is_in_no_pass_rate(sample):
    def fussy(response):
        return 1 / (len(response) % 4 > 0)

    ramet.sample("my.toml", ROWS, "out.jsonl", reward_funcs=fussy)
    rewards = [
        (len(t) % 4, r) for row in output() for t, r in zip(*map(row.get, ADDED[:2]), strict=True)
    ]
    assert {(rest > 0, reward) for rest, reward in rewards} == {(True, 1), (False, None)}
    assert {row["pass_rate"] for row in output()} <= {1, None}
    assert ramet.evaluate("out.jsonl").metrics["eval/pass@1"] == 1
    with pytest.raises(ramet.UsageError, match="Fix that and sample again"):
        ramet.sample("my.toml", ROWS, "broken.jsonl", reward_funcs=lambda response: 1 / 0)


def test_a_resume_grades_again_what_has_failed(sample, judge_server, monkeypatch):
    monkeypatch.setattr(stream, "ROUND_SECONDS", 0)
    flags = [*judge_server.flags, "--judge.rubric", "It has many letters.", "--judge.retries", 0]
    answer = judge_server.answer
    judge_server.answer = lambda body: answer(body) if len(judge_server.requests) < 10 else 500
    assert "Grading failed" in sample(*flags, expect=2)
    judge_server.answer = answer
    sample(*flags)
    assert all(None not in row["rewards"] for row in output())


def test_one_late_reward_that_is_no_verdict_takes_back_every_pass_rate(sample, submitted):
    Path("even.py").write_text("def even(response, answer): return 0.7 if answer == 15 else 1.0")
    assert "no row has a pass rate" in sample()
    assert {row["pass_rate"] for row in output()} == {None}
    submitted.clear()
    assert "needs to know which responses are correct" in sample("--correct-only", expect=2)
    sample("--task.threshold", 0.8)
    assert [row["pass_rate"] for row in output()] == [1] * 14 + [0]
    assert not submitted


def test_parquet_keeps_what_json_cannot(sample):
    rows = [{**row, "day": datetime.date(2025, 1, 1), "blob": b"\xff"} for row in ROWS[:3]]
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    assert "ends in .parquet" in sample(file="in.parquet", expect=2)
    sample(file="in.parquet", out="out.parquet")
    written = pq.read_table("out.parquet").to_pylist()
    assert [*map(bare, written)] == rows
    rate = fmean(row["pass_rate"] for row in written)
    assert ramet.evaluate("out.parquet").metrics["eval/pass@1"] == pytest.approx(rate)


def test_sft_teaches_each_correct_response_after_its_prefix(sample, taught):
    sample()
    expected = sorted(text for row in output() for text in exemplary(row))
    settings = {"task.train": "out.jsonl", "task.holdout": 0, "eval.every": 0, "epochs": 1}
    settings |= {"algorithm.name": "sft", "rollout.prompts": len(expected)}
    ramet.train(ramet.load_config("my.toml", settings))
    decode = make_tokenizer().decode
    assert all(decode(played.turns[0].input).endswith("So:") for played in taught)
    assert sorted("So:" + decode(t.completion.token_ids[:-1]) for t in taught) == expected


def test_training_reads_a_sampled_row_as_the_same_problem(sample):
    puzzles = [{"nums": [1, 2, n], "target": 3 + n} for n in range(3, 9)]
    write_rows(Path("in.jsonl"), puzzles)
    Path("mine.py").write_text(CODE)
    for name, flags in {"plain": {}, "played": {"task.environment": "mine.py:Turns"}}.items():
        flags |= {"task.reward": [], "task.holdout": 0, "rollout.max_turn_tokens": 2}
        out = ramet.sample("my.toml", "in.jsonl", f"{name}.jsonl", overrides=flags)
        problems = []
        for file in ("in.jsonl", out):
            with open_data(ramet.load_config("my.toml", flags | {"task.train": file})) as (
                _,
                data,
            ):
                problems.append(data.train)
        assert [p.key for p in problems[0]] == [p.key for p in problems[1]]
        for problem, row in zip(problems[1], output(out), strict=True):
            assert all(problem.row[name] == row[name] for name in ("pass_rate", "rewards"))


def test_a_runs_held_out_rows_stay_out_of_a_set_to_train_on(sample, command, model):
    flags = ["--task.train", "in.jsonl", "--steps", 2, "--checkpoint.every", 1, "--lora.rank", 2]
    assert command("train", "my.toml", *flags, "--optim.lr", 0.1, "--out", "run")[0] == 0
    last = read_rows(Path("run/rollouts/eval-2.jsonl"))
    held_out = {int(row["problem"].partition(":")[2]) for row in last}
    assert "holds out 3 of these" in sample(source="run")
    rows = output()
    assert len(rows) == 15
    sample("--pass-rate", 0, 1, source="run")
    assert output() == [row for row in rows if row["answer"] not in held_out]
    sample("--pass-rate", 0, 1, "--keep-held-out", source="run")
    assert output() == rows
    elsewhere = {"run": model, "run/checkpoints/step-1": model, "my.toml": "run/checkpoints/step-1"}
    for number, (source, name) in enumerate(elsewhere.items()):
        sample("--pass-rate", 0, 1, "--model", name, source=source, out=f"{number}.jsonl")
        assert {row["answer"] for row in output(f"{number}.jsonl")} == {*range(1, 16)} - held_out
    assert "the model has changed" in sample("--step", 1, source="run", expect=2)
    sample(source="run/checkpoints/step-1", out="early.jsonl")
    sample(out="base.jsonl")
    assert rows != output("early.jsonl") != output("base.jsonl")
    flags = ["--task.train", "out.jsonl", "--steps", 1, "--curriculum.objective", "difficulty"]
    assert command("train", "my.toml", *flags)[0] == 0


def test_a_model_trains_on_its_filtered_rows_and_is_evaluated_as_before(sample, command):
    flags = ["--task.train", "in.jsonl", "--steps", 6, "--out", "run"]
    assert command("train", "my.toml", *flags)[0] == 0
    sample("--pass-rate", 0, 1, source="run")
    flags = ["--model", "run", "--task.train", "out.jsonl", "--steps", 1, "--out", "next"]
    code, _, err = command("train", "my.toml", *flags)
    assert (code, "the one that these were chosen from" in err) == (2, True), err
    code, _, err = command("train", "my.toml", *flags, "--task.eval", "in.jsonl")
    assert code == 0, err
    first, second = (
        {row["key"] for row in read_rows(Path(run, "rollouts/eval-0.jsonl"))}
        for run in ("run", "next")
    )
    assert first == second


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_the_episodes_of_one_task_of_a_mix_are_sampled_and_imitated(sample, model, taught, out):
    train_mix(model, steps=0)
    rows = [{"level": 1}, {"level": 2, "data_source": "sums"}, {"level": 3, "data_source": "turns"}]
    write_rows(Path("in.jsonl"), rows)
    assert "with --task: sums, turns" in sample(source="run", expect=2)
    flags = ["--task", "turns", "--tasks.turns.threshold", 2.5]
    sample(*flags, source="run", out=out)
    written = pq.read_table(out).to_pylist() if "parquet" in out else output()
    assert [row["rewards"] for row in written] == [[3, 3], [], [3, 3]]

    settings = {"model": model, "algorithm.name": "sft", "steps": 1, "eval.every": 0}
    settings["task"] = {"train": out, "environment": "mine.py:Turns", "holdout": 0, "workers": 0}
    ramet.train(settings | {"rollout.prompts": 4})
    episodes = [json.loads(e) if "parquet" in out else e for r in written for e in r["episodes"]]
    assert sorted(map(json.dumps, episodes)) == sorted(json.dumps(t.messages) for t in taught)
