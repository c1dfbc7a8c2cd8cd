"""Prompts, responses and their ends, in tokens."""

import pytest
import torch
from helpers.tiny import BOS, CPU, EOS, TEMPLATE, THINKING_TEMPLATE, TURN, make_tokenizer, save_tiny

from ramet import UsageError, load_config
from ramet.environments.sessions import Environments
from ramet.inference.base import Limits
from ramet.inference.build import build_engine
from ramet.models.loading import load_policy, read_model_info
from ramet.rewards.grader import Grader
from ramet.rewards.referee import Referee
from ramet.rollout.mix import TaskSpec
from ramet.rollout.renderer import Renderer
from ramet.rollout.worker import LocalRolloutWorker, collect
from ramet.tasks.prompts import fill
from ramet.tasks.registry import Tasks
from ramet.types import GroupRequest, GroupSampling, Problem, Stream

PUZZLE = Problem("p", {"nums": [3, 2], "target": 5}, kind="countdown")
BASE_TEMPLATE = TEMPLATE.replace("<eos>", "<turn>")
TOKENIZER = make_tokenizer()


def dialogue_for(path, **task):
    return Renderer(
        Tasks(load_config(None, {"task": {"workers": 0, **task}}).task), read_model_info(path)
    )


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def roll_out(path, sampling, *, script=None, truncated="grade", **task):
    """One group. With a `script`, the model is made to write that text."""
    renderer, policy = dialogue_for(path, **task), load_policy(path, CPU)
    engine = build_engine(policy, Limits(64, 10**9, 512), renderer.chat.decode)
    if script is not None:
        tokens = iter(encode(script))
        head = engine.runner.model.model.get_output_embeddings()
        head.register_forward_hook(
            lambda _, __, out: out.index_fill(-1, torch.tensor(next(tokens)), 99)
        )
    tasks = renderer.tasks
    spec = TaskSpec(tasks.config, tasks, Environments(tasks.config), Grader(tasks, 99), None)
    rollouts = LocalRolloutWorker(engine, {"": spec}, {"": renderer}, sampling, truncated, seed=1)
    graded = collect(rollouts, [GroupRequest(PUZZLE, Stream.TRAIN, 0)])
    return Referee(renderer.tasks.config).settle(graded)[0].rollouts


@pytest.mark.parametrize("frame", ["chat", "plain", "raw"])
def test_a_prompt_has_exactly_one_bos(llama, frame):
    tokens = dialogue_for(llama, frame=frame).prompt(PUZZLE).token_ids
    assert tokens[0] == BOS
    assert tokens.count(BOS) == 1


def test_the_frames(llama):
    def text(frame):
        settings = {"frame": frame, "system": "Be brief.", "prompt": r"{nums}: \boxed{N}?"}
        return dialogue_for(llama, **settings).prompt(PUZZLE).text.replace(r"3 2: \boxed{N}?", "Q")

    assert text("chat") == "<bos>[system]Be brief.<eos>[user]Q<eos>[assistant]<think>"
    assert text("plain") == "<bos>Be brief.\n\nUser: Q\nAssistant: <think>"
    assert text("raw") == "<bos>Be brief.\n\nQ<think>"


@pytest.mark.parametrize(
    ("template", "frame"), [(TEMPLATE, "chat"), (BASE_TEMPLATE, "plain"), (None, "plain")]
)
def test_a_template_alone_does_not_make_a_model_instruction_tuned(tmp_path, template, frame):
    assert dialogue_for(save_tiny(tmp_path / "m", template=template)).chat.frame.name == frame


def test_a_forced_chat_frame_ends_at_the_templates_closing_token(tmp_path):
    renderer = dialogue_for(save_tiny(tmp_path / "m", template=BASE_TEMPLATE), frame="chat")
    assert renderer.ends(PUZZLE, renderer.prompt(PUZZLE), [50, TURN])
    assert renderer.reference(PUZZLE).completion[-1] == TURN


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_any_end_token_ends_a_rollout_and_none_is_forced(tmp_path, kind):
    ends = [EOS, *range(100, 120)]
    path = save_tiny(tmp_path, kind, generation={"eos_token_id": ends})
    completions = [rollout.completion for rollout in roll_out(path, GroupSampling(32, 12))]
    assert len({c.token_ids[-1] for c in completions if not c.truncated}) > 3
    assert any(c.truncated for c in completions)
    for completion in completions:
        assert not set(completion.token_ids[:-1]) & set(ends)
        assert completion.truncated == (completion.token_ids[-1] not in ends)
        assert len(completion.logprobs) == len(completion.token_ids)


def test_the_sampled_tokens_are_kept_although_their_text_would_tokenise_otherwise(llama):
    rollouts = roll_out(llama, GroupSampling(4, 20), reply_prefix="")
    assert any(encode(r.response) != list(r.completion.token_ids) for r in rollouts)
    for rollout in rollouts:
        text = TOKENIZER.decode(rollout.completion.token_ids)
        assert text.removesuffix("<eos>") == rollout.response


def test_the_stop_text_counts_only_outside_thinking(llama):
    reply = "<answer>1</answer></think><answer>3+2</answer>"
    [rollout] = roll_out(llama, GroupSampling(1, 99), script=reply + " and more")
    assert rollout.response == "<think>" + reply
    assert rollout.verdict.rewards == {"accuracy": 1, "format": 1}
    assert not rollout.completion.truncated


def test_in_the_plain_frame_a_response_ends_where_the_model_would_play_the_user(llama):
    [rollout] = roll_out(llama, GroupSampling(1, 99), script="Five\nUser: And?", frame="plain")
    assert (rollout.response, rollout.completion.truncated) == ("<think>Five", False)


@pytest.mark.parametrize("start", ["", "<bos>"])
def test_a_rendered_prompt_is_not_templated_again(llama, start):
    text = "User: Make 5.\nAssistant: Let me see.\n<think>"
    problem = Problem("p", {"question": start + text}, kind="countdown", form="rendered")
    prompt = dialogue_for(llama).prompt(problem)
    assert (prompt.text, prompt.prefill, prompt.plain) == ("<bos>" + text, "<think>", True)
    assert prompt.token_ids.count(BOS) == 1


def test_longrope_is_kept_below_the_length_at_which_its_angles_change(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    path = save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert read_model_info(path).context == 64


def test_a_reply_that_ends_on_its_last_allowed_token_is_not_truncated(llama):
    [rollout] = roll_out(llama, GroupSampling(1, 12), script="3+2</answer>", style="direct")
    assert rollout.response == "<answer>3+2</answer>"
    assert (rollout.completion.truncated, rollout.reward) == (False, 1)


@pytest.mark.parametrize(
    ("arguments", "style", "ending", "prefill"),
    [
        ({}, "think", "[assistant]<think>", "<think>"),
        ({}, "direct", "[assistant]<think>", "<think>"),
        ({"enable_thinking": False}, "think", "[assistant]<think></think>", ""),
        ({"enable_thinking": False}, "direct", "</think><answer>", "<answer>"),
    ],
)
def test_a_template_that_opens_or_closes_thinking(tmp_path, arguments, style, ending, prefill):
    path = save_tiny(tmp_path, template=THINKING_TEMPLATE)
    renderer = dialogue_for(path, template_args=arguments, style=style)
    assert renderer.prompt(PUZZLE).text.endswith(ending)
    assert renderer.prompt(PUZZLE).prefill == prefill


def test_an_answer_inside_thinking_that_the_template_opened_scores_nothing(tmp_path):
    path = save_tiny(tmp_path, template=THINKING_TEMPLATE)
    [rollout] = roll_out(
        path, GroupSampling(1, 99), script="<answer>3+2</answer><eos>", style="direct"
    )
    assert rollout.reward == 0
    with pytest.raises(UsageError, match="never closes it"):
        dialogue_for(path, style="direct").reference(PUZZLE)


def test_a_template_argument_that_does_nothing_is_refused(tmp_path):
    path = save_tiny(tmp_path, template=THINKING_TEMPLATE)
    with pytest.raises(UsageError, match="Did you mean 'enable_thinking'"):
        dialogue_for(path, template_args={"enable_think": False})
    with pytest.raises(UsageError, match="not in use"):
        dialogue_for(path, template_args={"enable_thinking": False}, frame="plain")


@pytest.mark.parametrize(
    ("rule", "reward", "masked"), [("grade", 1, False), ("zero", 0, False), ("mask", 1, True)]
)
def test_the_rules_for_a_truncated_response(llama, tmp_path, rule, reward, masked):
    (tmp_path / "r.py").write_text("def score(response, problem):\n    return problem['truncated']")
    spec = f"{tmp_path}/r.py:score"
    [rollout] = roll_out(llama, GroupSampling(1, 3), script="abc", truncated=rule, reward=spec)
    assert (rollout.reward, rollout.verdict.correct, rollout.masked) == (reward, reward, masked)


@pytest.mark.parametrize("frame", ["chat", "plain", "raw"])
@pytest.mark.parametrize("style", ["think", "direct"])
def test_a_reference_continues_its_prompt_and_grades_correct(llama, frame, style):
    renderer = dialogue_for(llama, frame=frame, style=style)
    example = renderer.reference(PUZZLE)
    assert example.completion[-1] == EOS
    response = renderer.chat.response(renderer.prompt(PUZZLE), example.completion)
    assert response == renderer.tasks["countdown"].solution(PUZZLE.row)


@pytest.mark.parametrize(
    ("mark", "style", "start"),
    [
        ("[THINK]", "think", "[THINK]"),
        ("<|channel|>analysis<|message|>", "think", "<|channel|>analysis<|message|>"),
        ("<|channel|>analysis<|message|>", "direct", "<|channel|>final<|message|><answer>"),
    ],
)
def test_a_reply_starts_in_the_models_own_way_of_thinking(tmp_path, mark, style, start):
    path = save_tiny(tmp_path, template=TEMPLATE + f"{{# {mark} #}}")
    renderer = dialogue_for(path, style=style)
    prompt, example = renderer.prompt(PUZZLE), renderer.reference(PUZZLE)
    response = renderer.chat.response(prompt, example.completion)
    assert (prompt.prefill, "think>" in response, response.count(start)) == (start, False, 1)
    assert renderer.tasks["countdown"].grade(response, PUZZLE.row).correct


def test_a_template_that_prints_the_date_gives_the_same_prompt_on_every_day(tmp_path):
    path = save_tiny(tmp_path, template="{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    assert dialogue_for(path).prompt(PUZZLE).text.startswith("2025-01-01")


@pytest.mark.parametrize(
    "solution", [[{"role": "assistant", "content": "So.\n#### 2"}], ["So.\n#### 2"]]
)
@pytest.mark.parametrize("name", ["gsm8k", "math", "custom"])
def test_a_solution_that_is_a_list_gives_its_text(name, solution):
    task = Tasks(load_config(None, {"task.reward": "r.py:f"}).task)[name]
    assert task.solution({"question": "?", "answer": "2", "solution": solution}).startswith("So.\n")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (r"{a} in \boxed{{}} or {{b}}", r"1 in \boxed{} or {b}"),
        (r"{a} in \frac{b}{\sqrt{2}}", r"1 in \frac{b}{\sqrt{2}}"),
        ("{{a}}", "{1}"),
    ],
)
def test_braces_in_a_template(template, text):
    assert fill(template, {"a": 1, "b": 2}) == text


def test_a_huge_prompt_is_refused_from_its_start(llama, monkeypatch):
    renderer, sizes = dialogue_for(llama), []
    problem = Problem("a:1", {"question": "x" * 10**6}, kind="gsm8k")
    real = renderer.chat.encode
    monkeypatch.setattr(
        renderer.chat, "encode", lambda text, *more: sizes.append(len(text)) or real(text, *more)
    )
    with pytest.raises(UsageError, match="reads 512 at most"):
        renderer.check_lengths([problem], 8, "rollout.max_tokens")
    assert max(sizes) < 20_000
