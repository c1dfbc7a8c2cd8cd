"""The manual's commands and links work. `make docs` checks the links between its pages."""

import re
import shlex

import pytest
from helpers import ROOT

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
        positional, flags = parse_flags(
            shlex.split(re.sub(r"--branch \S+", "", line), comments=True)
        )
        source = at_most_one(positional)
        config = ramet.load_config(TUTORIAL / source if source == "orders.toml" else source, flags)
        config = config.model_copy(update={"steps": 0})  # More steps extend the same run.
        default = (config.task.name, config.model, config.algorithm.name, config.seed)
        assert taken.setdefault(default if config.out == "auto" else config.out, config) == config
    assert len(taken) > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"\b(?:benchmarks|examples|src|tests)/[\w/.]*[\w/]", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []
