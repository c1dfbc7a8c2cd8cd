"""The manual's links lead somewhere, and its commands can be typed one after another."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT

from ramet import load_config
from ramet.cli.overrides import at_most_one, parse_flags

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
    lines = re.findall(r"(?m)^[# ]*ramet train (.*)", "\n".join(texts).replace("\\\n", " "))
    taken = {}
    for line in (line for line in lines if "my.toml" not in line):
        positional, flags = parse_flags(shlex.split(line, comments=True))
        config = load_config(at_most_one(positional), flags)
        default = (config.task.name, config.model, config.algorithm.name, config.seed)
        assert taken.setdefault(default if config.out == "auto" else config.out, config) == config
    assert len(taken) > 10


def test_the_settings_page_is_up_to_date():
    docs = ROOT / "docs"
    generated = subprocess.check_output([sys.executable, docs / "settings.py"], text=True)
    assert (docs / "settings.md").read_text() == generated, "run `make format`"
