r"""Each family's format of a reply, as the fields of a response template for transformers to parse.

The patterns are for the `regex` package, in which `A(*SKIP)(*FAIL)|B` finds B outside of any A.
"""

import regex

from ramet.tasks.parsing import THINKING

Fields = dict[str, dict[str, object]]

_STRING = r'"(?:[^"\\]|\\.)*+"?'
"""One that is never closed runs to the end, or each later quote would start another search."""
_PAST_STRINGS = rf"{_STRING}(*SKIP)(*FAIL)|"
_PAST_GEMMA_STRINGS = r'<\|"\|>.*?<\|"\|>(*SKIP)(*FAIL)|'
_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_TEXT = {"repeats": True, "join": ""}


def _calls(opening: str, closing: str, content: str = "json", **more: object) -> Fields:
    """Without a `name` in `opening`, what lies between the two patterns has the name too."""
    transform = _NAMED if "<name>" in opening else {"function": "{content}"}
    field = {"open_pattern": opening, "close_pattern": closing, "content": content}
    return {"tool_calls": {**field, "repeats": True, "transform": transform, **more}}


def _listed_calls(opening: str, closing: str, argument: str, **more: object) -> Fields:
    """Calls that list each `key` with its `value`. Other text, or no `closing`, is an error."""
    return _calls(
        opening,
        f"(?P<closed>{closing})",
        "xml-inline",
        content_args={"tag_pattern": rf"{argument}|\S", **more},
        transform={**_NAMED, "closed": "{closed}"},
    )


def _tagged_calls(opening: str, closing: str, key: str, value_end: str) -> Fields:
    """A value is not quoted, so it ends only at a `value_end` that no further text follows."""
    unnamed = key.replace("P<key>", ":")
    value = rf"(?P<value>(?:(?!\n{unnamed}).)*?){value_end}(?=\s*(?:{unnamed}|\Z))"
    return _listed_calls(opening, rf"(?:\G|(?<={value_end}))\s*{closing}", key + value)


def _invokes(prefix: str) -> Fields:
    key = rf'<{prefix}parameter name="(?P<key>[^"]+)"[^>]*>'
    opening = rf'<{prefix}invoke name="{_NAME}">'
    return _tagged_calls(opening, f"</{prefix}invoke>", key, f"</{prefix}parameter>")


def _thinking(opening: str, closing: str, key: str = "reasoning_content") -> Fields:
    return {key: {"open_pattern": opening, "close_pattern": rf"(?:{closing})\s*", **_TEXT}}


def _text_between(marks: str) -> Fields:
    return {"content": {"close_pattern": marks, **_TEXT}}


JSON_IN_TAGS = _calls(r"\n?<tool_call>", rf"{_PAST_STRINGS}</tool_call>\s*") | {
    "content": {"content_args": {"strip": False}, **_TEXT}
}
_LFM_THINKING = _thinking("<think>", "</think>", "thinking")
FORMATS: dict[str, Fields] = {
    "Qwen": JSON_IN_TAGS,
    "Qwen3.5": _tagged_calls(
        rf"<tool_call>(?:\s*<function={_NAME}>)?",
        r"</function>\s*</tool_call>",
        r"<parameter=(?P<key>[^>]+)>\n?+",
        r"\n?</parameter>",
    ),
    "GLM": _tagged_calls(
        rf"<tool_call>\s*{_NAME}?",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
        "</arg_value>",
    ),
    # Without marks of its own, only its keys tell a call from an answer in JSON.
    "Llama": _calls(
        r"(?:<\|python_tag\|>)?"
        r'(?=\{\s*(?:"(?:type|name)".{0,200}?"(?:parameters|arguments)"|"parameters".*?"name"))',
        rf"{_PAST_STRINGS}(?<=\}})[;\s]+(?=\{{)",
    ),
    "Mistral": _calls(
        rf"\[TOOL_CALLS\](?:{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\])?",
        rf"{_PAST_STRINGS}(?=\[TOOL_CALLS\])",
    ),
    "Mistral Nemo": _calls(r"\[TOOL_CALLS\]", r"\Z", repeats=False, transform=None),
    "GPT-OSS": _calls(
        rf"(?:<\|channel\|>\w+)? ?to=(?:functions\.)?{_NAME}.{{0,80}}?<\|message\|>", r"<\|call\|>"
    )
    | _thinking(r"<\|channel\|>analysis<\|message\|>", r"<\|end\|>", "thinking")
    | _text_between(
        r"<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>"
    ),
    "Gemma 4": _calls(
        rf"<\|tool_call>(?:call:{_NAME})?",
        rf"{_PAST_GEMMA_STRINGS}<tool_call\|>",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    "LFM2.5": _LFM_THINKING
    | _calls(
        r"<\|tool_call_start\|>",
        rf"'(?:[^'\\]|\\.)*+'(*SKIP)(*FAIL)|{_PAST_STRINGS}<\|tool_call_end\|>",
        "python-call-list",
        repeats=False,
        transform={"function": {"name": "{name}", "arguments": "{arguments}"}},
        transform_each=True,
    ),
    "LFM2.5, whose first templates escape nothing in a string": _LFM_THINKING
    | _listed_calls(
        rf"<\|tool_call_start\|>(?:\[{_NAME}\()?|(?<=\), )\G{_NAME}\(",
        r"\)(?:, (?=[\w.-]+\((?:\w+=|\)))|\]<\|tool_call_end\|>)",
        r"""(?P<key>\w+)=(?:(?P<quote>['"])(?P<value>.*?)(?P=quote)|"""
        r"(?P<value>[\w.+-]+|[\[{].*?))(?:, (?=\w+=)|\Z)",
    ),
    "Olmo 3": _listed_calls(
        rf"<function_calls>(?:\s*{_NAME}\()?|(?<=\)\n)\G{_NAME}\(",
        rf"{_PAST_STRINGS}\)(?:\n|</function_calls>)",
        rf'(?P<key>\w+)=(?P<value>(?:{_STRING}|[^"])+?)(?:, (?=\w+=)|\Z)',
        value_parser={"name": "json"},
    ),
    "DeepSeek V4": _invokes("\uff5cDSML\uff5c ?")
    | _text_between("</?\uff5cDSML\uff5c ?\\w*calls>"),
    "Muse": _invokes("atem:")
    | _thinking(r" ?to=self<\|message\|>", r"<\|eom\|>")
    | _text_between(
        r"<\|eom\|>|<\|start\|>assistant|</?atem:function_calls>| ?to=(?!self<)[\w.-]+<\|message\|>"
    ),
    "Inkling": _calls(
        r"[\w.-]{0,64}<\|content_invoke_tool_json\|>",
        rf"{_PAST_STRINGS}<\|end_message\|>",
        transform={"function": {"name": "{content.name}", "arguments": "{content.args}"}},
    )
    | _thinking(r"<\|content_thinking\|>", r"<\|end_message\|>")
    | _text_between(r"<\|(?:message_model|content_text|end_message)\|>"),
}
"""The names are only for the reader. A model has those that read what its chat template writes."""


def response_template(fields: Fields, think: str) -> dict[str, object]:
    """Unless the fields say otherwise, thinking opens with `think` and other text is `content`."""
    if "thinking" not in fields:
        fields = _thinking(regex.escape(think), regex.escape(THINKING[think])) | fields
    # The parser is given the reply with its prefilled start, and so needs nothing of the prompt.
    return {"start_anchor_pattern": r"\A", "fields": {"content": _TEXT, **fields}}


def with_gemma_calls_as_json(reply: str) -> str:
    """Gemma 4's templates write None and keys such as `first name` bare, which no parser reads."""
    before, opening, calls = reply.partition("<|tool_call>")
    outside = rf"(?s){_PAST_GEMMA_STRINGS}<tool_call\|>.*?(?:<\|tool_call>|\Z)(*SKIP)(*FAIL)|"
    calls = regex.sub(outside + r"(?<=[:,\[])None\b", "null", calls)
    calls = regex.sub(outside + r'(?<=[{,]) *([^\[\]{},:<"]+):', r'<|"|>\1<|"|>:', calls)
    return f"{before}{opening}{calls}"
