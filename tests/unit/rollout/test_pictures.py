"""Pictures in a conversation, under the chat templates of real models."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import trl
from helpers.pictures import noise, save_vlm, without_video  # noqa: F401

from ramet.config.run import VisionConfig
from ramet.config.task import TaskConfig
from ramet.endpoint.protocol import ApiError, read_request
from ramet.environments.tools import ToolCall, call_tool
from ramet.models.loading import read_model_info
from ramet.pictures import Picture, find_pictures
from ramet.rollout.conversation import Conversation
from ramet.rollout.renderer import Renderer
from ramet.tasks.registry import Tasks
from ramet.types import DEFAULT_FAMILY, Problem

TEMPLATES = Path(trl.__file__).with_name("chat_templates")


def zoom(part: str):
    """Shows a part of the picture.

    Args:
        part: Which one.
    """
    return [
        {"type": "text", "text": "Not <image> or <|image_pad|>:"},
        {"type": "image", "image": noise(2)},
    ]


@pytest.mark.usefixtures("without_video")
@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("idefics3", "smolvlm"),
        ("idefics3", "llava_next"),
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen2_5_vl", "qwen3_vl"),
        ("qwen2_5_vl", "qwen3_5_nothink"),
    ],
)
def test_a_tool_answers_with_a_picture(tmp_path, family, template):
    info = read_model_info(save_vlm(tmp_path, family), vision=VisionConfig(tower="frozen"))
    info.tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    renderer = Renderer(Tasks(TaskConfig(frame="chat")), info, {"zoom": zoom})
    problem = Problem("p", {"question": "So?"}, kind="ungraded", pictures=(Picture.of(noise(1)),))
    conversation = Conversation(renderer, problem, DEFAULT_FAMILY)
    first = conversation.prompt.token_ids
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"part": "a"}}}
    reply = renderer.messages.write({"role": "assistant", "content": "", "tool_calls": [call]})
    [parsed] = conversation.add_reply(renderer.chat.encode(reply))
    result = call_tool({"zoom": zoom}, parsed)
    conversation.add_answers(
        [{"role": "tool", "content": result.content, "images": [*result.pictures]}]
    )
    tokens = conversation.prompt.token_ids
    assert tokens[: len(first)] == first
    shown = [
        (token.picture, len(places) == token.num_tokens) for token, places in find_pictures(tokens)
    ]
    assert shown == [(Picture.of(noise(seed)), True) for seed in (1, 2)]
    assert info.processor.feature_token not in tokens
    text = renderer.chat.decode([token for token in tokens if token >= 0])
    assert "So?" in text
    assert "Not <image> or <|image_pad|>:" in text


@pytest.mark.parametrize("place", ["a.png", "file://a.png", "http://127.0.0.1:9/a.png"])
def test_neither_a_tool_nor_a_caller_can_have_a_file_read(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    noise(0).save("a.png")
    part = {"type": "image_url", "image_url": {"url": place}}
    result = call_tool({"get": lambda: [part]}, ToolCall("get", {}))
    assert (result.content, result.pictures) == ([part], ())
    for parts, said in (([part], "data: URL"), ([part] * 257, "at most 256")):
        with pytest.raises(ApiError, match=said):
            read_request(json.dumps({"messages": [{"role": "user", "content": parts}]}).encode())


def test_a_tools_json_shows_the_images_in_it_and_is_otherwise_text():
    found = [{"type": "article", "title": "A"}, {"type": "image", "name": "a.png", "bytes": 12}]
    assert call_tool({"get": lambda: found}, ToolCall("get", {})).content == found
    result = call_tool({"get": lambda: {"caption": "x", "it": noise(1)}}, ToolCall("get", {}))
    assert result.content == '{"caption": "x", "it": <image>}'
    assert result.pictures == (Picture.of(noise(1)),)


@pytest.mark.parametrize("frame", ["chat", "plain"])
def test_text_has_one_prompt_with_or_without_a_tower_and_an_export_takes_parts(tmp_path, frame):
    path, problem = save_vlm(tmp_path), Problem("p", {"question": "So?"}, kind="ungraded")
    infos = [read_model_info(path, vision=VisionConfig(tower=t)) for t in ("off", "frozen")]
    without, whole = (Renderer(Tasks(TaskConfig(frame=frame, system="S")), i) for i in infos)
    assert "So?" in without.prompt(problem).text == whole.prompt(problem).text
    parts = [{"type": "image"}, {"type": "text", "text": "So?"}]
    exported = infos[1].tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}],
        chat_template=whole.standalone_template(problem),
        tokenize=False,
        add_generation_prompt=True,
    )
    assert exported == whole.prompt(replace(problem, pictures=(Picture.of(noise(1)),))).text
