"""The GPU's top-p, without a GPU."""

import os
from importlib.util import find_spec

import pytest
from helpers.runs import run_helper
from helpers.tiny import CPU, thorough

from ramet.inference.sampler import top_p_kernel


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("mode", ["interpret", thorough("compile")])
def test_the_triton_kernel_keeps_what_a_sort_keeps_and_compiles(mode):
    """In a process of its own, since Triton reads TRITON_INTERPRET as it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(mode == "interpret"))}
    run_helper("top_p_cases", mode, env=environment)


def test_a_kernel_that_cannot_run_is_given_up_with_a_warning(caplog):
    assert top_p_kernel.__wrapped__(CPU) is None
    assert "Falling back to a sort" in caplog.text
