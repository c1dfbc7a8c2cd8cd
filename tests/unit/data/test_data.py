"""A user's problems, as `ramet data` shows them, and their split into training and evaluation."""

import bz2
import csv
import gzip
import io
import json
from datetime import date
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers.tiny import write_rows

from ramet import UsageError, load_config
from ramet.data.keys import History, all_keys
from ramet.data.mix import load_mix
from ramet.data.splits import limit_eval_sets
from ramet.rollout.mix import open_tasks
from ramet.tasks.prompts import build_messages
from ramet.tasks.registry import Tasks
from ramet.types import MAIN_SET, Problem

PUZZLES = [{"nums": [a, b], "target": a + b} for a in range(1, 7) for b in range(1, 7)]
ROWS = [
    {"question": 'Caf\xe9, "to go"; how\nmany?', "answer": "18"},
    {"question": "And\u2019s this?", "answer": "-1200"},
    {"question": "So?", "answer": "0.5"},
]


def load(config, history=None, *, training=True):
    with open_tasks(config) as tasks:
        sets, category = config.eval.sets, config.curriculum.category
        history = history or History()
        return load_mix(config.task, {"": tasks}, sets, category, history, training=training)


def split(recipe=None, **settings):
    flat = {key if "." in key else f"task.{key}": value for key, value in settings.items()}
    config = load_config(recipe, flat)
    data = limit_eval_sets(load(config), config.eval.problems, config.task.seed)
    return data.train, data.sets.get(MAIN_SET, [])


def keys(problems):
    return {(*sorted(problem.row["nums"]), problem.row["target"]) for problem in problems}


def table(rows=ROWS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(
        [header, *map(dict.values, rows)]
    )
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


def workbook(**sheets):
    book, sink = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(sink)
    return sink.getvalue()


@pytest.fixture
def listed(command):
    """Saves a file, and returns all the problems that are read from it."""

    def run(name, content, *flags, task="gsm8k", expect=0):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        options = ["--task.name", task, "--task.train", name, "--task.holdout", 0]
        code, out, err = command("data", *options, *flags)
        assert code == expect, err
        return err if expect else [json.loads(line) for line in out.splitlines()]

    return run


LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
NUMBERS = [{**row, "answer": float(row["answer"])} for row in ROWS]
SAVED_AS = {
    "bom.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-be"),
    "wide.jsonl": LINES.encode("utf-32"),
    "lines.json": LINES,
    "list.json": json.dumps(NUMBERS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "names.jsonl": LINES.replace('"question"', '"Problem "').replace('"answer"', '"Ground Truth"'),
    "chat.jsonl": "\n".join(
        json.dumps({"prompt": [{"role": "user", "content": r["question"]}], "target": r["answer"]})
        for r in ROWS
    ),
    "plain.csv": table(),
    "exponents.csv": table().replace("18", "1.8E+01").replace("1200", "\uff11200"),
    "floats.csv": table(NUMBERS),
    "windows.csv": table(lineterminator="\r\n"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";").replace("0.5", "0,5"),
    "title.csv": "Questions, March\n,\n" + table(header=(" QUESTION", "Answer ")) + "\n,\n",
    "indexed.csv": table(
        [{"i": i, **row} for i, row in enumerate(ROWS)], ("", "question", "answer")
    ),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "tabs.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "columns.parquet": parquet(NUMBERS),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "table.csv.bz2": bz2.compress(table().encode()),
    "columns.parquet.gz": gzip.compress(parquet(NUMBERS)),
    "book.xlsx": workbook(
        notes=[["By Ann", "March"]],
        sums=[["Sums"], [], [*ROWS[0]], *([*r.values()] for r in NUMBERS)],
    ),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them(listed, name):
    stem = name.partition(".")[0]
    wanted = [{"id": f"{stem}:{i}", **row, "category": None} for i, row in enumerate(ROWS, 1)]
    assert listed(name, SAVED_AS[name]) == wanted


@pytest.mark.parametrize("nums", ['"[3, 4]"', "[3 4]", '"3,4"', "3; 4", "\"['3', '4.0']\""])
def test_a_list_stored_as_text(listed, nums):
    [row] = listed("a.csv", f"Numbers,Target\n{nums},7.0\n", task="auto")
    assert (row["nums"], row["target"], row["category"]) == ([3, 4], 7, "2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "text", ["√2\u00d7π≤∞±½?", "m^(3)⋅kg^(\u22121)⋅s^(\u22122)", "一加一", "\x1b[1m\x01!"]
)
def test_text_that_looks_like_noise_keeps_its_encoding(listed, text, encoding):
    [row] = listed("a.csv", f"question,answer\n{text},2\n".encode(encoding))
    assert row["question"] == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("\u0434\u0432\u0430?", "cp1251"), ("\xe9?", "cp1252")]
)
def test_an_encoding_that_is_not_unicode_has_to_be_named(listed, text, encoding):
    content = f"question,answer\n{text},1".encode(encoding)
    assert "--task.encoding" in listed("a.csv", content, expect=2)
    assert listed("a.csv", content, "--task.encoding", encoding)[0]["question"] == text


def test_a_quote_in_an_unquoted_tsv_is_text(listed):
    rows = listed("a.tsv", 'question\tanswer\n"Up" is how far?\t1\nAnd down?\t2\n')
    assert [row["question"] for row in rows] == ['"Up" is how far?', "And down?"]


def test_one_row_that_holds_a_list_is_not_taken_for_a_wrapper(listed):
    assert len(listed("a.jsonl", '{"question": "So?", "answer": 1, "tests": [{"a": 1}, {}]}')) == 1


def test_an_overlap_is_found_behind_verls_instruction_and_in_any_case(tmp_path):
    def verl(text):
        prompt = f'{text} Let\'s think step by step and output the final answer after "####".'
        return {"prompt": prompt, "reward_model": {"ground_truth": "1"}, "data_source": "gsm8k"}

    first = write_rows(tmp_path / "a.jsonl", [verl("How many?"), verl("How far?")])
    second = write_rows(tmp_path / "b.jsonl", [{"question": "how  many?", "answer": 1}])
    assert [p.id for p in split(name="gsm8k", train=first, eval=second)[0]] == ["a:2"]


def test_columns_can_be_named(listed):
    flags = ["--task.columns.question", "frage", "--task.columns.answer", "2024"]
    [row] = listed("a.csv", "A title\nFrage;2024;answer\nWie viel?;5;6\n", *flags)
    assert (row["question"], row["answer"]) == ("Wie viel?", "5")
    assert "the columns are: q" in listed("a.jsonl", '{"q": 1}', *flags, expect=2)


GOOD = '{"nums": [1, 2], "target": 3}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"nums": [1, 2], "target": 3\n' + GOOD, "line 2 is not JSON"),
        ("a.json", '[\n{"nums": [1, 2]},\n{nums}\n]', "line 3 is not JSON"),
        ("a.jsonl", GOOD + "[1, 2]", "line 2: it is no object"),
        ("a.jsonl", GOOD + '{"nums": [1, 2]}', "line 2: there is no column 'target'"),
        ("a.jsonl", GOOD + '{"nums": [1, 2.5], "target": 3}', "line 2: `nums` has 2.5"),
        ("a.jsonl", GOOD + '{"nums": [1, 2], "target": true}', "line 2: `target` has True"),
        ("a.csv", "nums,target\n1 2,1.000", "line 2: `target` has '1.000'"),
        ("a.csv", "question,answer\nWhy?,Because", "line 2: `answer` ends in"),
        ("a.csv", "question,answer\nSo?,1\nWhy?,", "line 3: `answer` is ''"),
        ("a.csv", "question;answer\nSo?;70.000", "line 2: column 'answer' is '70.000', which"),
        ("a.csv", "question,answer\nSo?,1\nTotal,1", "line 3: column 'question'"),
        ("a.csv", "question,answer\nSo?,(540)", "line 2: `answer` is '(540)'"),
        ("a.csv", "question,answer\nSo?,#DIV/0!", "line 2: `answer` is '#DIV/0!'"),
        ("a.csv", "question,answer,label\nSo?,,1", "line 2: `answer` is ''"),
        ("a.csv", "question,answer\n,1", "line 2: `question` is ''"),
        ("a.csv", "question,answer\nOne, two?,3", "line 2: column 3, '3', is under no"),
        ("a.csv", "question;answer\nSo?;1,125", "line 2: column 'answer' is '1,125', which could"),
        ("a.csv", "question,answer\nSo?,3-Apr", "line 2: column 'answer' is '3-Apr', which looks"),
        ("a.jsonl", '{"question": "So?", "answer": "Jan-02"}', "line 1: `answer` is 'Jan-02'"),
        ("a.csv", "question,answer,category\nIf x is 2, what is 3?,3", "seems to continue"),
        ("a.csv", "question,answer,category\nWhere?,(1, 2)", "line 2: column 'answer' seems"),
        ("a.csv", "question,answer,category\nHalve 1,000 now.,500", "seems to continue"),
        ("a.jsonl", '{"question": "So?", "answer": ["1", "2"]}', "Give one answer"),
        ("a.jsonl", '{"question": "?", "answer": 1, "a": ' + "[" * 900 + "]" * 900 + "}", "nested"),
        ("a.csv", 'question,answer\nSo?,1\n"Why?,2\nAnd?,3', "line 3: a quoted cell is not closed"),
        ("a.csv", "question,Answer,answer\nSo?,1,2", "line 1: two columns are called 'answer'"),
        ("a.csv", "question,answer,target\nSo?,1,2", "line 2: the columns 'answer' and 'target'"),
        ("a.csv", b"question,answer\n\x81\xd8\xd8,1", "Save the file as UTF-8"),
        ("a.jsonl", r'{"question": "\ud83d", "answer": 1}', "line 1: the text has '\\ud83d'"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "answer": 1}', "line 1: the message"),
        ("a.parquet", parquet([{"question": None, "answer": 1}]), "row 1: `question` is None"),
        ("a.parquet", parquet(ROWS)[:-9], "not a whole parquet file"),
        ("a.xlsx", b"PK\x03\x04", "is not a whole workbook"),
        ("a.xlsx", workbook(a=[["question"]], b=[["problem"]]), "several sheets (a, b)"),
        ("a.xlsx", workbook(a=[[*ROWS[0]], ["So?", date(2024, 3, 4)]]), "line 2: `answer` ends in"),
        ("a.zip", b"PK\x03\x04", "is a workbook or an archive"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 1}]}', "several lists (train, test)"),
        ("a.csv", "", "holds no row"),
        ("a.csv", None, "does not exist"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,  # A workbook holds its date.
)
def test_a_broken_file_is_named_with_its_row_and_column(listed, name, content, message):
    task = "countdown" if "nums" in str(content) else "gsm8k"
    last = listed(name, content, task=task, expect=2).splitlines()[-1]
    assert name in last
    assert message in last


def test_a_hidden_file_is_not_offered_for_a_missing_one(tmp_path):
    missing = tmp_path / "sums.jsonl"
    write_rows(tmp_path / ".sums.jsonl", ROWS)
    write_rows(tmp_path / "my_sums.jsonl", ROWS)
    with pytest.raises(UsageError, match=r"Did you mean '.*my_sums\.jsonl'"):
        split(name="gsm8k", train=missing)


def test_rows_that_show_no_task_are_refused(listed):
    assert "Add --task.name" in listed("a.csv", table(), task="auto", expect=2)


def test_a_conversation_keeps_its_turns_and_hides_its_worked_reply(tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "1+1?")]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", "#### 2")]]
    path = write_rows(tmp_path / "a.jsonl", [{"messages": messages}])
    [problem], _ = split(name="gsm8k", train=path, holdout=0)
    task = Tasks(load_config().task)["gsm8k"]
    assert build_messages(task, problem) == [
        *messages[:3],
        {"role": "user", "content": task.prompt(problem.row)},
    ]
    assert task.prompt(problem.row).startswith("1+1?\n")
    assert task.gold(problem.row) == "2"


def test_a_prompt_template_does_not_leak_the_answer_or_pass_over_a_typo():
    def text(template):
        task = Tasks(load_config(None, {"task.prompt": template}).task)["gsm8k"]
        return build_messages(task, Problem("p", {"q": "Why?", "answer": 4}))[0]["content"]

    latex = r" \boxed{answer} \frac{a}{b} x^{2}"
    assert text(r"\n{q}" + latex) == r"\nWhy?" + latex
    with pytest.raises(ValueError, match="the columns are: q, answer"):
        text(r"Solve:\n{qq}")
    with pytest.raises(ValueError, match="shows nothing"):
        text(r"\boxed{q}")


def test_a_gold_answer_that_cannot_be_read_is_reported_at_load(tmp_path, caplog):
    rows = [
        {"problem": "A?", "solution": r"So \boxed{2x}."},
        {"problem": "B?", "answer": r"\frac{"},
    ]
    split(name="math", train=write_rows(tmp_path / "a.jsonl", rows))
    assert "1 gold answers cannot be read" in caplog.text
    assert "a:2" in caplog.text


def test_no_reordering_of_a_held_out_puzzle_is_trained_on(tmp_path):
    train, held = split(train=write_rows(tmp_path / "a.jsonl", PUZZLES))
    assert len(train) + len(held) == 36
    assert len(keys(held)) == 4
    assert not keys(train) & keys(held)


def test_the_split_follows_the_task_seed_and_not_the_limits():
    puzzles = {"puzzles": {"count": 100}}
    train, held = split(**puzzles)
    few_trained, few_held = split(**puzzles, limit=7, **{"eval.problems": 5})
    assert (len(few_trained), len(few_held)) == (7, 5)
    assert keys(few_trained) < keys(train) != keys(split(**puzzles, seed=1)[0])
    assert keys(few_held) < keys(held)


def test_the_quickstart_holds_out_enough_puzzles():
    train, held = split("quickstart")
    assert len(keys(held)) >= 200
    assert not keys(train) & keys(held)


def test_what_is_left_out_is_counted(tmp_path, caplog):
    first = write_rows(tmp_path / "a.jsonl", [*PUZZLES, {"nums": [1, 1], "target": 50}])
    second = write_rows(tmp_path / "b.jsonl", [{"nums": [2, 1], "target": 3}] * 2)
    train, held = split(train=first, eval=second)
    assert len(train) == 34
    assert [problem.id for problem in held] == ["b:1", "b:1"]
    assert "left out 1 with no solution, such as a:37" in caplog.text
    assert "2 training problems are also in task.eval" in caplog.text


def test_one_file_given_twice_is_split(tmp_path, caplog):
    path = write_rows(tmp_path / "a.jsonl", PUZZLES)
    assert split(train=path, eval=path) == split(train=path)
    assert "a part of them is held out" in caplog.text


def test_the_classic_split_of_a_benchmark_comes_with_a_warning(tmp_path, caplog):
    path = write_rows(tmp_path / "a.jsonl", [{"problem": f"{i}?", "answer": i} for i in range(30)])
    train, held = split(name="aime24", train=path, split="classic")
    assert [p.row["answer"] for p in train + held] == list(range(30))
    assert len(held) == 6
    assert "trains on the benchmark aime24" in caplog.text


def test_a_model_is_evaluated_on_all_of_a_benchmark_that_it_never_saw(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"problem": f"{i}?", "answer": i} for i in range(30)])
    config = load_config(None, {"task.name": "aime24", "task.train": path})
    data = load(config)
    histories = None, History(frozenset(["other"])), History(all_keys(data.train), data.held_out)
    sizes = [len(load(config, history, training=False).sets[MAIN_SET]) for history in histories]
    assert sizes == [30, 30, 6]


def test_a_folders_splits_and_subfolders(tmp_path, caplog):
    for domain in ("biology", "physics"):
        (tmp_path / domain).mkdir()
        for name in ("train", "test", "dev"):
            row = {"prompt": f"{domain} {name}?\nA: x\nB: y", "answer": "A"}
            write_rows(tmp_path / domain / f"{name}.jsonl", [row])
    train, held = split(name="choice", train=tmp_path)
    assert [(p.id, p.category) for p in train] == [
        ("biology/train:1", "biology"),
        ("physics/train:1", "physics"),
    ]
    assert [p.id for p in held] == ["biology/test:1", "physics/test:1"]
    assert "dev.jsonl" in caplog.text


def test_files_of_one_name_in_a_folder_give_different_problems_different_ids(tmp_path):
    for side in ("train", "test"):
        write_rows(tmp_path / f"{side}.jsonl", [{"question": f"{side} one?", "answer": 1}])
        (tmp_path / f"{side}.csv").write_text(f"question,answer\n{side} two?,2")
    _, held = split(name="gsm8k", train=tmp_path)
    assert [problem.id for problem in held] == ["test.csv:1", "test.jsonl:1"]


@pytest.mark.parametrize(
    ("names", "clear"),
    [
        (("gsm8k_train", "gsm8k_test"), True),
        (("train-00000-of-00001", "test_set"), True),
        (("train", "web_dev"), False),
        (("algebra", "unit_test"), False),
        (("train", "test", "more"), False),
    ],
)
def test_a_split_is_not_guessed_from_part_of_a_name(tmp_path, names, clear):
    for name in names:
        write_rows(tmp_path / f"{name}.jsonl", [{"question": name, "answer": 1}])
    if not clear:
        with pytest.raises(UsageError, match="does not say which split"):
            split(name="gsm8k", train=tmp_path)
    sides = split(name="gsm8k", train=tmp_path, strict=clear)
    assert [[p.row["question"] for p in side] for side in sides] == [[names[0]], [names[1]]]


@pytest.fixture
def hub_copy(tmp_path, monkeypatch):
    """A folder laid out as openai/gsm8k is on the Hub, at that name in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    root, card = Path("openai/gsm8k"), "---\nconfigs:\n"
    for subset in ("main", "socratic"):
        (root / subset).mkdir(parents=True)
        card += f"- config_name: {subset}\n  data_files:\n"
        for name in ("train", "test"):
            card += f"  - split: {name}\n    path: {subset}/{name}-*\n"
            rows = [{"question": f"{subset} {name} {i}?", "answer": "#### 1"} for i in range(3)]
            (root / subset / f"{name}-00000-of-00001.parquet").write_bytes(parquet(rows))
    (root / "README.md").write_text(card + "---\n")


@pytest.mark.usefixtures("hub_copy")
@pytest.mark.parametrize(
    ("location", "trained", "evaluated"),
    [
        ("auto", "main train", "main test"),
        ("openai/gsm8k:socratic", "socratic train", "socratic test"),
        ("openai/gsm8k:main:test", "main test", "main test"),
    ],
)
def test_a_data_set_in_the_hubs_layout(location, trained, evaluated):
    train, held = split(name="gsm8k", train=location)
    assert {p.row["question"][:-3] for p in train} == {trained}
    assert {p.row["question"][:-3] for p in held} == {evaluated}


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--task.name", "gsm8k"], "--task.train FILE"),
        (["--task.name", "choice"], "--task.train FILE"),
        (["--task.train", "Jiayi-Pan/Countdown-Tasks-3to4"], "--task.train FILE"),
        (["quickstart", "--eval.sets", "math500"], "--eval.sets.math500 FILE"),
    ],
)
def test_without_the_hub_the_message_says_how_to_give_a_file(command, monkeypatch, flags, fix):
    def unreachable(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    monkeypatch.setattr(datasets, "get_dataset_config_names", unreachable)
    code, _, err = command("data", *flags)
    assert code == 2
    assert fix in err


def test_sciknowevals_rows_on_the_hub(listed):
    common = {"prompt": {"default": "Choose."}, "answer": "", "domain": "Biology"}
    choices = {"text": ["x", "y"], "label": ["A", "B"]}
    rows = [
        {
            **common,
            "question": "Which?",
            "choices": choices,
            "answerKey": "B",
            "type": "mcq-2-choices",
        },
        {**common, "question": "Discuss.", "answerKey": "", "type": "open-ended-qa"},
    ]
    [row] = listed(write_rows(Path("a.jsonl"), rows), None, task="choice")
    assert row == {
        "id": "a:1",
        "question": "Which?\n\nA: x\nB: y",
        "answer": "B",
        "category": "Biology",
    }


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("countdown", PUZZLES),
        ("gsm8k", [{"question": f"{i}?", "answer": f"So.\n#### 1,00{i}"} for i in range(5)]),
        ("math", [{"problem": f"{i}?", "answer": f"{i}x", "level": 2} for i in range(5)]),
        ("choice", [{"question": f"{i}?", "choices": ["x", "y"], "answer": 1} for i in range(5)]),
    ],
)
def test_verl_files_out_and_in_again(command, name, rows):
    path = write_rows(Path("a.jsonl"), rows)
    assert command("data", "--task.name", name, "--task.train", path, "--out", "verl")[0] == 0
    tasks = Tasks(load_config().task)
    for part, before, after in zip(
        ("train", "test"), split(name=name, train=path), split(train="verl"), strict=True
    ):
        saved = pq.read_table(f"verl/{part}.parquet").to_pylist()
        for index, (row, old, new) in enumerate(zip(saved, before, after, strict=True)):
            task, extra = tasks[new.kind], row["extra_info"]
            assert new.row.get("level") == old.row.get("level")
            assert (new.kind, new.category) == (name, old.category)
            assert build_messages(task, new) == build_messages(task, old) == row["prompt"]
            assert (extra["split"], extra["index"], extra["family"]) == (part, index, "default")
            assert row["messages"][-1] == {
                "role": "assistant",
                "content": extra["reference_solution"],
            }
            assert task.solution(new.row) == extra["reference_solution"]
            assert task.grade(extra["reference_solution"], new.row).correct
            variants = json.loads(row["prompt_variants_json"])
            assert len({json.dumps(prompt) for prompt in variants.values()}) == 4
            assert variants["default"] == row["prompt"]
    tasks.close()


def test_data_source_picks_each_rows_grader(command):
    def row(source, truth, response):
        prompt = [{"role": "user", "content": "So?"}]
        model = {"ground_truth": truth}
        return {
            "data_source": source,
            "prompt": prompt,
            "reward_model": model,
            "response": response,
        }

    rows = [row("openai/gsm8k", "5", "#### 5"), row("lighteval/MATH", "2x", r"\boxed{x+x}")]
    _, out, _ = command("grade", "auto", write_rows(Path("a.jsonl"), rows))
    assert [json.loads(line)["correct"] for line in out.splitlines()] == [True, True]
    unknown = write_rows(Path("b.jsonl"), [row("mine", "5", "#### 5")])
    assert "no grader is known for the data_source 'mine'" in command("grade", "auto", unknown)[2]
    assert json.loads(command("grade", "gsm8k", unknown)[1])["correct"]


def test_the_real_files_are_read_whole(real_data):
    train, _ = split(train=real_data / "verl" / "countdown_test.parquet", holdout=0)
    assert {(p.kind, p.form) for p in train} == {("countdown", "rendered")}
    assert len(train) == 2001
    train, held = split(name="choice", train=real_data / "sciknoweval", **{"eval.problems": 999})
    assert len(held) == 434
    assert {p.category for p in train} == {"biology", "chemistry", "material", "physics"}
