"""`torch.compile`, as all of ramet uses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
RECOMPILATIONS = 256
"""One layer's code serves decoding, scoring and training, for every model in the process."""


_is_configured = ContextVar("is_configured", default=False)


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as one graph, for any number of rows. Torch caches its kernels on the disk."""
    return compiler_settings()(torch.compile(function, fullgraph=True, dynamic=True))


@contextmanager
def compiler_settings() -> Iterator[None]:
    """They take as long to set as a small kernel runs, so a pass sets them once for all layers."""
    if _is_configured.get():
        yield
        return
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    token = _is_configured.set(True)
    try:
        with (
            dynamo.patch(recompile_limit=RECOMPILATIONS, specialize_float=True),
            shapes.patch(use_duck_shape=False),  # type: ignore  # Sizes that are equal by chance.
            # The backward pass makes element-wise results again, which halves what a layer keeps.
            autograd.patch(
                ban_recompute_materialized_backward=False,
                ban_recompute_used_far_apart=False,
                ban_recompute_long_fusible_chains=False,
            ),
        ):
            yield
    finally:
        _is_configured.reset(token)


def fixed_sizes(tensor: Tensor, first_dim: int = 0) -> Tensor:
    """Has compiled code take the sizes from that dimension on as constants, which is faster."""
    torch._dynamo.mark_static(tensor, list(range(first_dim, tensor.dim())))
    return tensor


def custom_op(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Makes a function one operation, of which the compiler sees only `fake`'s empty result.

    It has no gradient, and a call costs less than one of `torch.library.custom_op`. `mutates` names
    the arguments that it changes in place.
    """

    def register(function: F) -> F:
        name = f"ramet::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        return cast(F, getattr(torch.ops.ramet, function.__name__).default)

    return register
