"""Keeping checkpointed layers' inputs in host memory between the forward and the backward pass.

The copies run on a stream of their own. An input leaves while its layer computes, and comes back
while the layer after it is in its backward pass. Only streams wait for each other, never the host.
"""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from launcher.sizing import chunks


def offload_inputs(layers: Iterable[nn.Module], device: torch.device) -> None:
    """Of layers whose `forward` is checkpointed."""
    host = _Host(device)
    for layer in layers:
        layer.forward = partial(_forward, host, layer)


def host_page(device: torch.device) -> Tensor:
    return torch.empty(chunks.HOST_PAGE, dtype=torch.uint8, pin_memory=device.type == "cuda")


class _Host:
    """Pinned memory in pages of one size, which are used again.

    torch's own cache would round each tensor up to a power of two, and keep every size that it saw.
    A page is free as soon as its last copy is queued, since all copies share one stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.module = device, torch.get_device_module(device)
        self.stream = self.module.Stream()
        self.free: list[Tensor] = []
        self.latest: weakref.ref[_Offloaded] | None = None

    def pages(self, size: int) -> list[Tensor]:
        count = -(-size // chunks.HOST_PAGE)
        return [self.free.pop() if self.free else host_page(self.device) for _ in range(count)]

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each target and source, after all the computation that is queued so far."""
        self.stream.wait_stream(self.module.current_stream(self.device))
        with self.module.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def finish(self) -> None:
        """Later computation comes after the copies, so their tensors may be read or freed."""
        self.module.current_stream(self.device).wait_stream(self.stream)


class _Offloaded:
    def __init__(self, host: _Host, tensor: Tensor) -> None:
        self.host, self.shape, self.dtype = host, tensor.shape, tensor.dtype
        self.arriving: Tensor | None = None
        self.pages: list[Tensor] = []
        self.pages = host.pages(tensor.nbytes)  # If this fails, `__del__` still runs.
        self.earlier, host.latest = host.latest, weakref.ref(self)
        host.copy(self._beside_pages(tensor))

    def _beside_pages(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        pieces = tensor.view(-1).view(torch.uint8).split(chunks.HOST_PAGE)
        return ((page[: len(piece)], piece) for page, piece in zip(self.pages, pieces, strict=True))

    def fetch(self) -> Tensor:
        if self.arriving is None:
            self.arriving = torch.empty(self.shape, dtype=self.dtype, device=self.host.device)
            self.host.copy((piece, page) for page, piece in self._beside_pages(self.arriving))
        return self.arriving

    def take(self) -> Tensor:
        tensor = self.fetch()
        self.host.finish()
        self.arriving = None
        if self.earlier and (earlier := self.earlier()):
            earlier.fetch()
        return tensor

    def __del__(self) -> None:
        if self.arriving is not None:
            self.host.finish()
        self.host.free += self.pages


def _forward(host: _Host, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward  # FSDP gives the layer another class after this is installed.
    if not (args and layer.training and torch.is_grad_enabled()):
        return forward(layer, *args, **kwargs)
    hidden = args[0].contiguous()
    try:
        # Other arguments, such as masks, are shared by all layers. The hooks outlive this call, so
        # they must not hold the tensor.
        with saved_tensors_hooks(partial(_pack, host, id(hidden)), _unpack):
            return forward(layer, hidden, *args[1:], **kwargs)
    finally:
        host.finish()


def _pack(host: _Host, wanted: int, tensor: Tensor) -> _Offloaded | Tensor:
    return _Offloaded(host, tensor.detach()) if id(tensor) == wanted else tensor.detach()


def _unpack(packed: _Offloaded | Tensor) -> Tensor:
    return packed.take() if isinstance(packed, _Offloaded) else packed
