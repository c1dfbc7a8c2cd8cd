"""Shows a docstring's `Example:` section as code. Griffe does that only for `Examples:`."""

import re

import griffe


class DoctestExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
