"""The one hook into transformers: attention is handed to a layout that comes with the call.

The model sees one flat row of tokens with explicit positions. Which token may attend to which is
known only to the layout, so causality, sliding windows, soft-capping and sinks are applied there.
"""

from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from ramet.kernels.attention import Layer

IMPLEMENTATION = "ramet"


class AttentionBackend(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each, and the result, is [tokens, heads, size]. Key and value may have fewer heads."""
        ...

    def for_compiled_layer(self) -> "AttentionBackend | None":
        """What the next layer needs, in a form that is the same for every layer.

        None has the layer run eagerly.
        """
        ...


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ramet_backend: AttentionBackend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(scale, sliding_window, softcap, s_aux)
    # Under autocast the rotary embedding leaves queries and keys in fp32, and values not.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return ramet_backend.attend(layer, query, key, value).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attend)
