import pytest

from ramet import Config, UsageError, load_config
from ramet.cli.overrides import parse_flags
from ramet.config.load import recipe_names, to_toml


def test_defaults_then_the_file_then_flags(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text("epochs = 2\nseed = 5\n[task.template_args]\na = 1\n[optim]\nlr = 0.5")
    _, flags = parse_flags(["--seed", "6", "--task.template-args.b-c", "false", "--steps=3"])
    config = load_config(path, flags)
    assert (config.seed, config.optim.lr, config.rollout.prompts) == (6, 0.5, 8)
    assert config.task.template_args == {"a": 1, "b-c": False}
    assert (config.steps, config.epochs) == (3, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [("[rollout]\nsample = 3", "Did you mean 'rollout.samples'"), ("steps = ", "not valid TOML")],
)
def test_a_mistake_in_a_file_names_the_file(tmp_path, text, message):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(UsageError, match=f"my.toml.*{message}"):
        load_config(tmp_path / "my.toml")


def test_an_empty_file_is_pointed_out(tmp_path, caplog):
    (tmp_path / "my.toml").touch()
    load_config(tmp_path / "my.toml")
    assert "my.toml holds no settings" in caplog.text


def test_paths_in_a_file_are_found_beside_it(tmp_path):
    (tmp_path / "r.py").touch()
    (tmp_path / "my.toml").write_text('model = "org/name"\ntask.reward = "r.py:score"')
    config = load_config(tmp_path / "my.toml")
    assert (config.model, config.task.reward) == ("org/name", [f"{tmp_path}/r.py:score"])


@pytest.mark.parametrize("recipe", [None, *recipe_names()])
def test_a_written_config_reads_back(tmp_path, recipe):
    config = load_config(recipe)
    (tmp_path / "c.toml").write_text(to_toml(config))
    assert load_config(tmp_path / "c.toml") == config


def test_a_config_can_be_made_in_python(tmp_path):
    config = Config(out=tmp_path, task={"reward": "r.py:f"}, optim={"betas": (0.5, 0.5), "lr": 1})
    assert (config.out, config.task.reward, config.optim.lr) == (str(tmp_path), ["r.py:f"], 1.0)


def test_a_recipe_on_another_task_leaves_its_data_behind():
    task = load_config("tinyzero", {"task.name": "gsm8k"}).task
    assert (task.train, task.split, task.frame) == ("auto", "seeded", "auto")


def test_a_stored_config_keeps_its_meaning(tmp_path):
    (tmp_path / "config.toml").write_text('task.split = "classic"\nrollout.reuse_gb = 1.5')
    assert load_config(tmp_path / "config.toml") == load_config({"task.split": "file_order"})


def test_a_table_of_a_mix_follows_task_for_the_keys_that_it_leaves_out(tmp_path):
    (tmp_path / "a.jsonl").touch()
    (tmp_path / "c.toml").write_text(
        '[task]\nseed = 3\npuzzles.count = 7\n[tasks.my-a]\ntrain = "a.jsonl"\n'
        "puzzles.max_number = 9\nseed = 0\n[tasks.b]"
    )
    config = load_config(tmp_path / "c.toml", {"tasks.my-a.max-failures": 0.1})
    (tmp_path / "stored.toml").write_text(to_toml(config))
    a, b = load_config(tmp_path / "stored.toml", {"task.seed": 4}).task_configs().values()
    assert (a.seed, a.puzzles.count, a.puzzles.max_number, a.max_failures) == (0, 7, 9, 0.1)
    assert (a.train, b.seed, b.puzzles.max_number) == (str(tmp_path / "a.jsonl"), 4, 99)
