"""The example in each public name's docstring runs, and prints what it says."""

import doctest
import inspect

import pytest
import torch

import ramet
import ramet.trl

PUBLIC = {name: module for module in (ramet, ramet.trl) for name in module.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_of_a_public_name_is_right(name):
    text = inspect.getdoc(getattr(PUBLIC[name], name))
    names = {"ramet": ramet, "torch": torch}
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0
