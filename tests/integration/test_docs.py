"""The manual agrees with the code. `make docs` checks the links between its pages."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT
from helpers.public import public_names

import ramet
from ramet.cli.overrides import at_most_one, parse_flags

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TUTORIAL = ROOT / "examples" / "tutorial"


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_no_two_trainings_claim_one_folder(monkeypatch):
    monkeypatch.chdir(ROOT)
    texts = [path.read_text() for path in [*PAGES, *ROOT.glob("examples/*.*")]]
    lines = re.findall(r"(?m)^[#$ ]*ramet train (.*)", "\n".join(texts).replace("\\\n", " "))
    taken = {}
    for line in (line for line in lines if "my.toml" not in line):
        positional, flags = parse_flags(shlex.split(line, comments=True))
        source = at_most_one(positional)
        config = ramet.load_config(TUTORIAL / source if source == "orders.toml" else source, flags)
        config = config.model_copy(update={"steps": 0})  # More steps extend the same run.
        default = (config.task.name, config.model, config.algorithm.name, config.seed)
        assert taken.setdefault(default if config.out == "auto" else config.out, config) == config
    assert len(taken) > 10


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")} - {"index.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"\b(?:benchmarks|examples|src|tests)/[\w/.]*[\w/]", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_architecture_page_names_every_package_and_only_modules_that_exist():
    source, text = ROOT / "src" / "ramet", (ROOT / "docs" / "architecture.md").read_text()
    named = set(re.findall(r"`((?!examples/)\w+/(?:\w+\.py)?)`", text)) - {"tests/"}
    assert {f"{path.parent.name}/" for path in source.glob("*/__init__.py")} <= named
    assert [path for path in named if not (source / path).exists()] == []


@pytest.mark.parametrize("name", ["orders.toml", "reward.py", "use_model.py"])
def test_the_tutorial_shows_its_files_as_they_are(name):
    assert (TUTORIAL / name).read_text() in (ROOT / "docs" / "tutorial.md").read_text()


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"(?m)^::: ramet\.([\w.]+)", (ROOT / "docs" / "api.md").read_text())
    assert sorted(listed) == sorted(public_names())


def test_the_settings_page_is_up_to_date():
    docs = ROOT / "docs"
    generated = subprocess.check_output([sys.executable, docs / "settings.py"], text=True)
    assert (docs / "settings.md").read_text() == generated, "run `make format`"


def test_the_table_of_trls_arguments_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "trl_arguments.py"))
    assert script["PAGE"].read_text() == script["updated_page"](), "run `make format`"
