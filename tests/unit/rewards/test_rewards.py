"""A user's reward functions: what they return, how they are called and how they are stopped."""

import asyncio
import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from helpers.runs import RUN, column
from helpers.tiny import read_rows, write_rows

from ramet import UsageError, load_config
from ramet.rewards.grader import Grader
from ramet.rewards.inputs import GradeRequest
from ramet.rewards.referee import Referee
from ramet.rewards.totals import LARGEST
from ramet.tasks.registry import Tasks
from ramet.types import Completion, Group, GroupRequest, Problem, Prompt, Stream, Trajectory

ROW = {"question": "Why?", "answer": "So.\n#### 1,200", "extra": [7]}


@pytest.fixture
def grade(tmp_path, monkeypatch):
    """Grades one group of responses with the functions in `source`."""
    monkeypatch.chdir(tmp_path)

    def run(source, responses=("text",), names=("score",), problem=None, **task):
        Path("r.py").write_text(source)
        settings = {"reward": [f"r.py:{name}" for name in names], "workers": 0, **task}
        problem = problem or Problem("a:3", json.loads(json.dumps(ROW)), kind="gsm8k")
        completion = Completion((5, 6), (0.0, 0.0), 0.0, False)
        with closing(Grader(Tasks(load_config(None, {"task": settings}).task), 8)) as grader:
            attempts = [
                GradeRequest(problem, Trajectory.of_reply(text, completion, prefill="<think>"))
                for text in responses
            ]
            [rollouts] = grader.grade_all([attempts])
        group = Group(GroupRequest(problem, Stream.TRAIN, 0), Prompt("", ()), rollouts)
        [group] = Referee(grader.tasks.config).settle([group], training=True, made_up=True)
        assert problem.row.get("extra", [7]) == [7]
        return group.rollouts

    return run


@pytest.mark.parametrize(
    ("result", "rewards", "total", "correct"),
    [
        ("0.75", {"score": 0.75}, 0.75, None),
        ("0.5", {"score": 0.5}, 0.5, None),
        ("None", {"score": None}, None, None),
        ("float('nan')", {"score": None}, None, None),
        ("float('inf')", {"score": LARGEST}, LARGEST, None),
        ("{'hard': 0, 'easy': 1}", {"hard": 0, "easy": 1}, 0.25, None),
        ("{'hard': 0, 'correct': True, 'feedback': 'So.'}", {"hard": 0}, 0, True),
        ("{'correct': True}", {"score": 1}, 1, True),
        ("problem['extra'].pop() + problem['tokens'] + len(response)", {"score": 13}, 13, None),
    ],
)
def test_what_a_function_may_return(grade, result, rewards, total, correct):
    [rollout] = grade(f"def score(response, problem):\n    return {result}", weights={"easy": 0.25})
    assert (rollout.verdict.rewards, rollout.reward) == (rewards, total)
    assert rollout.verdict.correct is correct


def test_a_reward_that_is_only_sometimes_named_is_zero_otherwise(grade, caplog):
    results = [{"a": 1, "penalty": -1}, {"a": 1}, None]
    rollouts = grade("import json\nscore = lambda r, _: json.loads(r)", map(json.dumps, results))
    assert [rollout.reward for rollout in rollouts] == [0, 1, None]
    assert rollouts[2].verdict.rewards == {"a": None, "penalty": None}
    assert "'penalty' is given for some responses only" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_several_functions_plain_and_async_with_a_sibling_import(grade, workers):
    Path("sibling_of_the_reward.py").write_text("from math import pi")
    source = (
        "from sibling_of_the_reward import pi\na = lambda r, p: 0\nasync def b(r, p): return pi"
    )
    [rollout] = grade(source, names=["a", "b"], workers=workers)
    assert (rollout.verdict.rewards, rollout.verdict.correct) == ({"a": 0, "b": math.pi}, None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(r, p): ...", "Did you mean 'scores'"),
        ("def score(): ...", "no parameter for the response"),
        ("def score(r, p, gold): ...", "can ask for: response, problem, answer"),
        (
            "def score(r, expected_value): ...",
            "could mean the gold answer or the row.*ground_truth",
        ),
        ("def score(r, p:", "fails when it is imported: SyntaxError"),
        ("\nimport absent_package", r"ModuleNotFoundError.*r.py, line 2"),
        ("def score(r, p): return '1'", "no number"),
        ("def score(r, p): raise SystemExit", "raised SystemExit"),
        ("def score(r, p): return {'a': 1, 'correct': 'no'}", "as `correct`"),
        ("def score(r, p):\n    return p['gold']", r"a:3.*KeyError.*r.py, line 2.*extra"),
        ("def score(completions): return 1.0", "one reward a completion"),
        ("def score(solution_str): return {'acc': 1}", "must have `score`"),
    ],
)
def test_a_faulty_function_is_explained(grade, source, message, workers):
    with pytest.raises(UsageError, match=message):
        grade(source, workers=workers)


def test_a_function_that_kills_its_process_is_explained(grade):
    with pytest.raises(UsageError, match="a:3: The process that ran your code died"):
        grade("import os\nscore = lambda r, p: os._exit(1)", workers=1)


def test_a_verl_function_trains_on_its_score_alone(grade):
    source = """
def score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, solution_str, ground_truth) == ("openai/gsm8k", "text", "1200")
    return {"score": 0, "length": 900, "pred": "text", "acc": extra_info["extra"] == [7]}
"""
    [rollout] = grade(source)
    assert (rollout.verdict.rewards, rollout.reward, rollout.verdict.correct) == (
        {"score": 0},
        0,
        True,
    )


def test_a_verl_function_gets_a_verl_rows_own_values(grade):
    row = {"data_source": "mine", "reward_model": {"ground_truth": [1]}, "extra_info": {"n": 3}}
    source = """
def score(data_source, solution_str, ground_truth, extra_info):
    return [data_source, solution_str, ground_truth, extra_info] == ["mine", "Hm", [1], {"n": 3}]
"""
    problem = Problem("a:1", row, kind="custom", form="rendered")
    assert grade(source, ["<think>Hm"], problem=problem)[0].reward == 1


CONVERSATION = Problem("a:1", ROW, kind="gsm8k", messages=({"role": "user", "content": "Why?"},))
CAREFUL = """
def score(prompts, completions{hint}, extra, **_):
    try:
        return [{text} == "text" and e == [7] for c, e in zip(completions, extra)]
    except Exception:
        return [0] * len(completions)
"""


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("text", "kind", "hint", "right", "wrong"),
    [
        ("c.strip()", "text", ": list[str]", None, CONVERSATION),
        ("c[0]['content']", "messages", ": list[list[dict[str, str]]]", CONVERSATION, None),
    ],
)
def test_a_trl_function_gets_the_datas_form_or_what_it_declares(
    grade, text, kind, hint, right, wrong, workers
):
    source = CAREFUL.format(text=text, hint="")
    assert grade(source, problem=right)[0].reward == 1
    assert grade(source, problem=wrong, completions=kind, workers=workers)[0].reward == 1
    assert grade(CAREFUL.format(text=text, hint=hint), problem=wrong)[0].reward == 1


def test_a_trl_function_for_the_other_form_stops_the_run_with_the_setting(train):
    Path("reward.py").write_text(
        "score = lambda completions: [c[0]['content'] for c in completions]"
    )
    assert "task.completions can say text or messages" in train(expect=2)[1]


@pytest.mark.parametrize("search", ["c.count('x')", "'x' in c"])
def test_a_search_for_text_in_messages_is_refused_and_not_scored_as_nothing(grade, search):
    source = f"score = lambda completions: [{search} for c in completions]"
    with pytest.raises(UsageError, match="completions can say text or messages"):
        grade(source, problem=CONVERSATION)
    assert grade(source, problem=CONVERSATION, completions="text")[0].reward == 1


def test_an_async_trl_function_gets_the_tokens(grade):
    source = "async def score(completion_ids): return [len(i) / 2 for i in completion_ids]"
    assert grade(source)[0].reward == 1


def test_64_rewards_run_at_one_time(grade):
    """Each waits for all the others to have started, so they time out unless all run at once."""
    source = """
import os, time
def score(response, problem):
    open(f"started-{response}", "w").close()
    while sum(name.startswith("started") for name in os.listdir()) < 64:
        time.sleep(0.05)
    return int(response)
"""
    rollouts = grade(source, map(str, range(64)), workers=64, timeout=60)
    assert [rollout.reward for rollout in rollouts] == list(range(64))


SPINNING = """
import os, subprocess, sys
from sibling_that_scores import SCORES
def score(response, problem):
    if response in SCORES:
        return SCORES[response]
    child = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    with open("pids.partial", "w") as file:
        print(os.getppid(), os.getpid(), child.pid, file=file)
    os.rename("pids.partial", "pids")
    while True:
        pass
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def all_ended():
    def runs(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
        return state.stdout.strip()[:1] not in ("", "Z")

    return not any(map(runs, Path("pids").read_text().split()))


def test_a_spinning_reward_scores_as_the_worst_and_leaves_no_process(grade):
    Path("sibling_that_scores.py").write_text("SCORES = {'good': 1, 'bad': -3}")
    good, late, bad = grade(SPINNING, ["good", "hang", "bad"], workers=1, timeout=2)
    assert (good.reward, late.reward, bad.reward) == (1, -3, -3)
    assert (late.timed_out, late.verdict.correct, bad.timed_out) == (True, None, False)
    wait_until(all_ended)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_process_outlives_the_command(tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    Path("sibling_that_scores.py").write_text("SCORES = {}")
    Path("r.py").write_text(SPINNING)
    path = write_rows(Path("a.jsonl"), [{"response": "hang"}])
    command = [
        sys.executable,
        "-m",
        "ramet",
        "grade",
        "custom",
        path,
        "--task.reward",
        "r.py:score",
    ]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_until(Path("pids").exists)
        os.kill(process.pid, how)
    wait_until(all_ended)


def test_what_a_reward_prints_stays_out_of_the_verdicts(command):
    Path("r.py").write_text("def score(r, p):\n    print('noise')\n    return 1")
    path = write_rows(Path("a.jsonl"), [{"response": "a"}])
    _, out, _ = command("grade", "custom", path, "--task.reward", "r.py:score")
    assert json.loads(out)["correct"]


def test_the_length_reward_is_there_when_it_has_a_weight(command):
    path = write_rows(Path("a.jsonl"), [{"response": "#### 1", "answer": 1, "tokens": 64}])
    verdict = json.loads(command("grade", "gsm8k", path, "--task.weights.length", 2)[1])
    assert verdict["rewards"] == {"accuracy": 1, "format": 1, "length": 0.75}
    assert verdict["reward"] == 2.5


def test_reasoning_gym_generates_and_scores(command):
    flags = ["--task.options.size", 10, "--task.options.max_animals", 4]
    code, out, _ = command("data", "--task.name", "gym:leg_counting", *flags)
    rows = [json.loads(line) for line in out.splitlines()]
    assert (code, len(rows)) == (0, 8)
    replies = [{**rows[0], "response": f"<answer>{a}</answer>"} for a in (rows[0]["answer"], "x")]
    _, out, _ = command("grade", "gym:leg_counting", write_rows(Path("a.jsonl"), replies))
    assert [json.loads(line)["reward"] for line in out.splitlines()] == [1, 0.1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["gym:n_queens"], "can run an answer as Python"),
        (["gym:countdown"], "can run an answer as Python"),
        (["gym:leg_countin"], "Did you mean 'leg_counting'"),
        (["gym:leg_counting", "--task.options.legs", 1], "task.options does not suit"),
    ],
)
def test_reasoning_gym_refusals(command, flags, message):
    code, _, err = command("data", "--task.name", *flags)
    assert code == 2
    assert message in err


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "source",
    [
        "def score(completions, **_): return [len(c) / len(max(completions)) for c in completions]",
        "def score(solution_strs, ground_truths): return [len(s) / 4 for s in solution_strs]",
        "def score(solution_strs, **_): return [{'score': len(s) / 4} for s in solution_strs]",
        "def score(completion_ids, **_): return [2**n / 4 for n in range(len(completion_ids))]",
        "def score(prompts, completion_ids, **_): return [2**n / 4 for n in range(len(prompts))]",
        "def score(**k): return [len(c) / 4 for c in k['completions']]",
        "class score:\n    def __call__(self, response, row): return len(response) / 4",
    ],
)
def test_a_batch_function_gets_its_group_in_order(grade, source, workers):
    assert [r.reward for r in grade(source, ["a", "bb", "cccc"], workers=workers)] == [0.25, 0.5, 1]


@pytest.mark.parametrize("name", ["truth", "ground_truth", "gt", "expected", "x: str", "y_true"])
def test_a_second_argument_that_is_named_for_the_answer_gets_it(grade, name):
    source = f"def score(model_output, {name}): return model_output == {name.partition(':')[0]}"
    assert [rollout.reward for rollout in grade(source, ["1200", "7"])] == [1, 0]


@pytest.mark.parametrize(
    ("parameters", "result"),
    [
        ("reply", "reply == 'text'"),
        ("r, puzzle", "puzzle['extra'] == [7]"),
        ("r, problem, answer", "(problem['extra'], answer) == ([7], '1200')"),
        ("*, answer, response", "(response, answer) == ('text', '1200')"),
        ("r, p, answer=None, **rest", "(answer, rest) == (None, {})"),
        ("*both", "both[1]['extra'] == [7]"),
    ],
)
def test_further_parameters_go_by_their_exact_names(grade, parameters, result):
    assert grade(f"def score({parameters}): return {result}")[0].reward == 1


def test_a_row_is_given_to_an_argument_that_asks_for_one_and_the_response_must_be_first(grade):
    assert grade("def score(r, answer: dict): return answer['extra'][0]")[0].reward == 7
    with pytest.raises(UsageError, match="Put the response first"):
        grade("def score(truth, response): return 1")


def test_a_function_that_raises_is_called_once_in_one_form(grade):
    source = (
        "def score(completions):\n    open('calls', 'a').write(repr(completions))\n    None + 1"
    )
    with pytest.raises(UsageError, match="raised TypeError"):
        grade(source, "ab")
    assert Path("calls").read_text() == "['a', 'b']"


@pytest.mark.parametrize(("setting", "wanted"), [("auto", 1), ("messages", 1), ("text", 4)])
def test_what_does_not_show_its_form_is_called_as_the_data_is(grade, setting, wanted):
    source = "score = lambda completions: [*map(len, completions)]"
    assert grade(source, problem=CONVERSATION, completions=setting)[0].reward == wanted


def test_a_trl_function_is_told_the_step_and_compares_a_group(train):
    Path("reward.py").write_text(
        "def score(completions, trainer_state):\n"
        "    step = 100 * trainer_state.max_steps + 10 * trainer_state.global_step\n"
        "    return [step + i for i in range(len(completions))]"
    )
    train("--steps", 2)
    for name, start in [("train-1", 200), ("train-2", 210), ("eval-2", 220)]:
        rewards = [row["reward"] for row in read_rows(RUN / "rollouts" / f"{name}.jsonl")]
        assert rewards == [start, start + 1, start + 2, start + 3] * 3


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        ("pack/sub/r.py:score", "from ..util import VALUE"),
        ("pack/sub/r.py:score", "from .. import VALUE"),
        ("pack.sub.r:score", "from pack.util import VALUE"),
    ],
)
def test_a_reward_in_a_package_is_loaded_and_its_files_are_watched(train, spec, line):
    Path("pack/sub").mkdir(parents=True)
    Path("pack/__init__.py").write_text("from .util import VALUE")
    Path("pack/sub/__init__.py").touch()
    Path("pack/util.py").write_text("VALUE = 0.75")
    Path("pack/sub/r.py").write_text(f"{line}\nimport pack.util\nscore = lambda r, p: VALUE")
    flags = ["--task.reward", spec, "--steps", 1, "--task.workers", 1]
    train(*flags)
    assert column("train/reward") == [0.75]
    Path("pack/util.py").write_text("VALUE = 0.5")
    assert "contents of task.reward have changed" in train(*flags, expect=2)[1]


def test_a_reward_beside_its_helper_or_in_an_installed_module(grade, command):
    Path("util.py").write_text("VALUE = 3")
    assert grade("from .util import VALUE\nscore = lambda r, p: VALUE")[0].reward == 3
    path = write_rows(Path("a.jsonl"), [{"response": "a"}])
    assert not json.loads(command("grade", "custom", path, "--task.reward", "operator:eq")[1])[
        "reward"
    ]
    assert (
        "No module named 'absent'"
        in command("grade", "custom", path, "--task.reward", "absent:f")[2]
    )


def test_an_async_reward_works_inside_a_running_event_loop(grade):
    async def cell():
        return grade("import asyncio\nasync def score(r, p): return await asyncio.sleep(0, 2)")

    assert asyncio.run(cell())[0].reward == 2


def test_a_reward_that_always_times_out_stops_the_run(train):
    Path("reward.py").write_text("import time\nscore = lambda r, p: time.sleep(60)")
    flags = ["--task.workers", 12, "--task.timeout", 0.05, "--eval.every", 0, "--steps", 1]
    assert "raise task.timeout" in train(*flags, expect=2)[1]
    train(*flags, "--task.max-failures", 1)
    assert column("train/missing_rewards") == [12]


def test_without_fork_the_message_fits_the_grader(command, monkeypatch):
    monkeypatch.delattr(os, "fork")
    path = write_rows(Path("a.jsonl"), [{"response": r"\boxed{x+x}", "answer": "2x"}])
    err = command("grade", "math", path)[2]
    assert ("Linux, macOS or WSL" in err, "task.workers" in err) == (True, False)
