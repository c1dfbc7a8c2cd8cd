"""Keys are hidden, and ordinary text is not."""

from pathlib import Path

from ramet.utils.redact import hide_credentials


def test_ordinary_text_is_not_taken_for_a_key(train, monkeypatch):
    for name, value in [
        ("SSH_KEY", "/home/a/id_1"),
        ("DB_PASSWORD", "password"),
        ("A_TOKEN", "12345678"),
    ]:
        monkeypatch.setenv(name, value)
    text = (
        "/home/a/id_1 password 12345678 task-specific-instructions-follow http://a.invalid:80/b@c"
    )
    assert hide_credentials(text) == text
    Path("t.py").write_text(
        "import ramet\nclass T(ramet.Task):\n    prompt = lambda s, p: p['question']\n    grade = 0"
    )
    options = ["--task.options", "{eos_token = '<|im_end|>', answer_key = 'final_answer'}"]
    train("--task.name", "t.py:T", *options, "--steps", 0)


def test_a_key_at_the_start_of_a_line_is_hidden_in_json_too():
    assert hide_credentials('"failed:\\nsk-' + "a1" * 12 + '"') == '"failed:\\n[hidden]"'


def test_a_name_that_starts_as_a_key_does_is_kept_and_a_key_is_not():
    name, key = "sk-learn-model-selection-tools", "sk-proj-" + "Ab1" * 10
    assert hide_credentials(f"{name} {key}") == f"{name} [hidden]"
