import gc
import os
from pathlib import Path

import pytest
import torch
from helpers.judge import serving_judge
from helpers.runs import REWARD, ROWS, SETTINGS, letters
from helpers.tiny import save_tiny, write_rows
from hypothesis import settings
from torch._dynamo.testing import CompileCounterWithBackend

import ramet
from ramet.cli.main import main
from ramet.kernels import compiled
from ramet.studies.workers import Workers

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
torch.set_num_threads(1)  # Threads only slow down models this small.


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all of torch and transformers.


@pytest.fixture(autouse=True)
def no_charts(request, monkeypatch):
    """Drawing a report's charts takes longer than a tiny run, so only marked tests draw them."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("ramet.report.html.to_svg", lambda chart: "")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("RAMET_TEST_DATA"):
        pytest.skip("RAMET_TEST_DATA does not name the folder of public data sets")
    return Path(os.environ["RAMET_TEST_DATA"])


@pytest.fixture
def judge_server():
    with serving_judge() as server:
        yield server


@pytest.fixture
def compilations(monkeypatch):
    """Has torch trace as ever, and run the trace in place of generating code. Counts the traces."""
    counter, original = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: original(f, backend=counter, **options)
    )
    compiled.compiled.cache_clear()
    torch.compiler.reset()
    yield counter
    compiled.compiled.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `ramet` in an empty folder, and returns its exit code, output and error output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def train(command, llama):
    write_rows(Path("rows.jsonl"), ROWS)
    Path("reward.py").write_text(REWARD)
    Path("my.toml").write_text(SETTINGS.format(model=llama))

    def run(*flags, expect=0):
        code, out, err = command("train", "my.toml", *flags)
        assert code == expect, err
        return out, err

    return run


@pytest.fixture
def train_objects(train):
    """`ramet.train` with the settings of `train`, and its data and reward as objects."""

    def run(settings=(), **objects):
        config = ramet.load_config("my.toml", {"task.workers": 64, **dict(settings)})
        return ramet.train(config, **{"train_dataset": ROWS, "reward_funcs": letters} | objects)

    return run


@pytest.fixture
def study_runs(monkeypatch):
    """Has a study do its runs in this process, and lists their names."""
    names, ended = [], []

    def start(workers, job):
        names.append(job.name)
        ended.append((job, not main(["train", str(job.settings)])))

    monkeypatch.setattr(Workers, "start", start)
    monkeypatch.setattr(Workers, "busy", property(lambda workers: bool(ended)))
    monkeypatch.setattr(Workers, "collect", lambda workers, seconds: [ended.pop(0)])
    return names
