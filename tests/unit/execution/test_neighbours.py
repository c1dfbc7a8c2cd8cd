"""Each of a user's files imports the modules that are beside it."""

import json
import pickle
import sys
from pathlib import Path

import pytest
from helpers.tiny import write_rows

from ramet.errors import UsageError
from ramet.execution.user_code import load_object

FORMS = {
    "at the top": "import helper\nvalue = lambda: helper.VALUE",
    "in a call": "def value():\n    from helper import VALUE\n    return VALUE",
    "through another": "import middle\nvalue = lambda: middle.value()",
    "a bare folder": "import lib.inner\nvalue = lambda: lib.inner.VALUE",
    "a package": "from pack import inner\nvalue = lambda: inner.VALUE",
    "relative": "from . import helper\nvalue = lambda: helper.VALUE",
    "by name": "import importlib\nvalue = lambda: importlib.import_module('helper').VALUE",
    "imported already": "import json\nvalue = lambda: json.VALUE",
    "installed": "import this\nvalue = lambda: this.VALUE",
}


@pytest.fixture(autouse=True)
def versions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("ramet.execution.neighbours._added", set())
    for number in (1, 2):
        files = dict.fromkeys(["helper", "lib/inner", "pack/inner", "json", "this"], "VALUE = {}")
        files |= {"pack/__init__": "", "middle": FORMS["in a call"]}
        for name, text in files.items():
            path = Path(f"v{number}/{name}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.format(number))
    yield
    for name in ("helper", "middle", "lib", "lib.inner", "pack", "pack.inner"):
        sys.modules.pop(name, None)


def load(number, text):
    Path(f"v{number}/my.py").write_text(text)
    return load_object(f"v{number}/my.py:value", "task.reward")


@pytest.mark.parametrize("form", FORMS)
def test_two_files_each_get_their_own(form):
    first, second = load(1, FORMS[form]), load(2, FORMS[form])
    assert [second(), first(), second()] == [2, 1, 2]
    assert sys.modules["json"] is json


@pytest.mark.parametrize("workers", [0, 2])
def test_two_rewards_each_get_their_own(command, workers):
    for number in (1, 2):
        Path(f"v{number}/my.py").write_text(
            f"{FORMS['in a call']}\nr{number} = lambda r, p: value()"
        )
    path = write_rows(Path("a.jsonl"), [{"response": "a"}])
    rewards = ["--task.reward", "v1/my.py:r1", "v2/my.py:r2", "--task.workers", workers]
    assert json.loads(command("grade", "custom", path, *rewards)[1])["rewards"] == {
        "r1": 1,
        "r2": 2,
    }


def test_a_missing_neighbour_is_not_taken_from_another_file_unless_that_is_asked_for():
    Path("v2/helper.py").unlink()
    load(1, FORMS["at the top"])
    with pytest.raises(UsageError, match="No module named 'helper'"):
        load(2, FORMS["at the top"])
    assert load(2, f"import sys\nsys.path.append('v1')\n{FORMS['at the top']}")() == 1


def test_an_edit_counts_in_the_next_run_and_a_neighbour_is_otherwise_shared():
    text = "import helper\nvalue = lambda: helper"
    assert load(1, text)() is load(1, text)()
    Path("v1/helper.py").write_text("VALUE = 3\nclass Kept: pass")
    helper = load(1, text)()
    assert helper.VALUE == 3
    assert type(pickle.loads(b"chelper\nKept\n)R.")) is helper.Kept


def test_a_library_is_not_hidden_by_a_folder_of_data_a_packages_file_or_the_file_itself():
    Path("v1/numpy").mkdir()
    assert load(1, "import numpy\nvalue = lambda: numpy.pi")() > 3
    assert load(1, "import json\nvalue = lambda: json")() is not json
    Path("v1/json.py").write_text("import json\nvalue = lambda: json")
    assert load_object("v1/json.py:value", "task.reward")() is json
    Path("v2/__init__.py").touch()
    assert load(2, "import json, helper\nvalue = lambda: (json, helper.VALUE)")() == (json, 2)
