"""Whatever our parsers are given, they return or refuse with a UsageError.

Each test also gives sound input, which must be taken.
RAMET_FUZZ_EXAMPLES=20000 runs them for longer.
"""

import json
import os
import signal
import tomllib
from contextlib import closing, contextmanager, suppress

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from ramet import UsageError, load_config
from ramet.cli.data import list_problems
from ramet.cli.overrides import parse_flags
from ramet.config.advice import config_warnings
from ramet.config.load import FIELDS, to_toml
from ramet.config.refusals import check_algorithm
from ramet.evaluation.saved import evaluate_saved
from ramet.tasks.registry import Tasks
from ramet.utils.redact import hide_credentials

fuzz = settings(
    max_examples=int(os.environ.get("RAMET_FUZZ_EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
ROWS = {
    "countdown": {"nums": [1, 2, 30], "target": 32},
    "gsm8k": {"question": "?", "answer": "1200"},
    "math": {"question": "?", "answer": r"\frac{1}{2}"},
    "choice": {"question": "?\nA: one\nB: two", "answer": "B"},
}
MARKS = [
    *"0123.,;:=+-*/^_()[]{}$%<> \n\t\\'\"xAB\0\u00b2\u0663\ud800",
    *("<answer>", "</answer>", "<think>", "</think>", "####", r"\boxed{", r"\frac", r"\text{"),
    *(r"\sqrt", r"\pm", r"\left(", " or ", "1e999", "30", "9" * 5000, "://", "sk-"),
]
TEXT = st.lists(st.sampled_from(MARKS), max_size=12).map("".join) | st.text(max_size=8)
VALUE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | TEXT
    | st.sampled_from(["A", "2", "auto"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["role", "content", "ground_truth", "target", "text", "label", "columns_json"]
            ),
            inner,
        )
    ),
    max_leaves=5,
)
COLUMNS = [
    *("question", "prompt", "answer", "solution", "nums", "target", "choices", "system", "level"),
    *("category", "reward_model", "extra_info", "data_source", "response", "responses", "correct"),
    *("rewards", "reward", "tokens", "group", "id", "domain", "messages"),
]


@pytest.fixture(scope="module")
def tasks():
    with closing(Tasks(load_config(None, {"task.timeout": 1}).task)) as made:
        yield made


def grade(task, response):
    """Whether it is correct, after checking that the verdict agrees with itself."""
    row = task.read(ROWS[task.config.name])
    task.signature(response, row)
    with suppress(TimeoutError):
        verdict = task.grade(response, row)
        assert verdict.rewards["accuracy"] == verdict.correct <= verdict.parsed
        assert bool(verdict.feedback) != verdict.correct
        return verdict.correct
    return False


@pytest.mark.parametrize("name", ROWS)
@fuzz
@given(TEXT, st.sampled_from(["{}", "<answer>{}</answer>", "#### {}", "\\boxed{{{}}}"]))
def test_answers(tasks, name, text, frame):
    task, response = tasks[name], frame.format(text)
    grade(task, response)
    assert not grade(task, "<think>" + response.replace("</think>", ""))
    thought = response.replace("think>", "")
    assert grade(task, f"<think>{thought}</think>{task.solution(task.read(ROWS[name]))}")


@contextmanager
def processor_time_limit(seconds):
    """The signal also stops a regular expression. A busy machine does not use the time up."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("it hangs"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("name", ROWS)
def test_a_very_long_answer_of_one_thing_does_not_hang(tasks, name):
    """Each takes milliseconds. A parser that is quadratic in these would take minutes."""
    for mark in (mark for mark in MARKS if len(mark) < 20):
        for start, end in [("", ""), ("<answer>", "</answer>"), ("#### 1", "x"), ("\\boxed{", "}")]:
            text = start + mark * (100_000 // len(mark)) + end
            with processor_time_limit(10):
                grade(tasks[name], text)
                hide_credentials(text)


def read_every_way(path, name):
    """How many of the two ways take the file: as problems, and as responses."""
    config = load_config(None, {"task.name": name, "task.holdout": 0, "eval.responses": str(path)})
    taken = 0
    with suppress(UsageError):
        problems = list(list_problems(load_config(config, {"task.train": path})))
        assert all(problem["question"] for problem in json.loads(json.dumps(problems, default=str)))
        taken += 1
    with suppress(UsageError):
        metrics = evaluate_saved(config, None).metrics
        assert 0 <= json.loads(json.dumps(metrics, allow_nan=False))["pass@1"] <= 1
        taken += 1
    return taken


@fuzz
@given(
    st.sampled_from(["auto", "countdown", "gsm8k", "choice"]),
    st.dictionaries(st.sampled_from(COLUMNS), VALUE, max_size=3),
    st.sampled_from([{}, {"correct": True}, {"reward_model": {"ground_truth": 1}, "prompt": "?"}]),
)
@example("gsm8k", {}, {})
def test_rows(tmp_path, name, changes, kind):
    row = {**ROWS.get(name, {}), "response": "1", "problem_id": 1, **kind, **changes}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    sound = name != "auto" and not changes and not kind
    assert read_every_way(tmp_path / "rows.jsonl", name) == 2 or not sound


TABLE = [b"question,answer,response\n", b"1?,2,3\n"]


@fuzz
@given(
    st.sampled_from([".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt"]),
    st.lists(
        st.sampled_from(
            [
                *TABLE,
                b'{"question": "?", "answer": 1}\n',
                *(b"PAR1", b"\xff\xfe", b"\xef\xbb\xbf", b"[" * 5000, b"9" * 5000, b"x" * 140_000),
                *(bytes([byte]) for byte in b'",;\t\r\n[]{}\0\x81\xe9'),
            ]
        )
        | st.binary(max_size=6),
        max_size=8,
    ),
)
@example(".csv", TABLE)
def test_files(tmp_path, suffix, pieces):
    (tmp_path / f"rows{suffix}").write_bytes(b"".join(pieces))
    sound = (suffix, pieces) == (".csv", TABLE)
    assert read_every_way(tmp_path / f"rows{suffix}", "gsm8k") == 2 or not sound


def checked_settings(make):
    """The settings, which must read back as they were written, or None if they are refused."""
    try:
        config = make()
        check_algorithm(config)
        config_warnings(config)
    except UsageError:
        return None
    assert load_config(None, tomllib.loads(to_toml(config).encode().decode())) == config
    return config


@fuzz
@given(
    st.lists(
        st.sampled_from([f"--{key}{end}" for key in FIELDS for end in ("", ".a")])
        | TEXT
        | VALUE.map(json.dumps),
        max_size=4,
    )
)
@example(["--seed", "7"])
def test_flags(arguments):
    config = checked_settings(lambda: load_config(None, parse_flags(arguments)[1]))
    assert arguments != ["--seed", "7"] or config.seed == 7


@fuzz
@given(
    st.sampled_from([*FIELDS, "task", "task.weights.a", "eval.sets.a", "a", '""']),
    st.lists(
        VALUE.map(json.dumps) | TEXT | st.sampled_from(["2020-01-01", "{a = 1}", "[" * 2000]),
        min_size=1,
        max_size=2,
    ),
)
@example("seed", ["7"])
def test_files_of_settings(tmp_path, key, values):
    text = "\n".join(f"{key}{'.a' * i} = {value}" for i, value in enumerate(values))
    (tmp_path / "my.toml").write_bytes(text.encode(errors="surrogatepass"))
    config = checked_settings(lambda: load_config(tmp_path / "my.toml"))
    assert text != "seed = 7" or config.seed == 7
