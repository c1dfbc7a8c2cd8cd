"""`torch.compile`, as all of ramet uses it."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])
RECOMPILATIONS = 256
"""One layer's code serves decoding, scoring and training, for every model in the process."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as one graph, for any number of rows. Torch caches its kernels on the disk."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    graph = torch.compile(function, fullgraph=True, dynamic=True)
    patches: list[Any] = [
        dynamo.patch(recompile_limit=RECOMPILATIONS, specialize_float=True),
        shapes.patch(use_duck_shape=False),  # type: ignore  # Sizes that are equal only by chance.
        # The backward pass makes element-wise results again, which halves what a layer keeps.
        autograd.patch(
            ban_recompute_materialized_backward=False,
            ban_recompute_used_far_apart=False,
            ban_recompute_long_fusible_chains=False,
        ),
    ]
    for patch in patches:
        graph = patch(graph)
    return graph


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
