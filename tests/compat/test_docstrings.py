"""Every public name explains its arguments, and has an example that is right."""

import doctest
import inspect
import re

import pytest
import torch
from helpers.public import public_names

import ramet


@pytest.mark.parametrize("name", public_names())
def test_a_public_name_has_its_arguments_and_an_example(name):
    value = public_names()[name]
    text = inspect.getdoc(value)
    if name not in ("Config", "UsageError"):  # Each setting has a docstring of its own.
        described = text.partition("Args:")[2].partition("Examples:")[0]
        for parameter in inspect.signature(value).parameters:
            assert re.search(rf"\b{parameter}:|`{parameter}`", described), parameter
    names = {"ramet": ramet, "torch": torch}
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    assert examples.examples
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0
