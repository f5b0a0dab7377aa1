"""The merge one tensor at a time, in the layout of the base's files."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from launcher.compat.transformers import CHANGED
from launcher.errors import InputError, RunError
from launcher.merging import layers
from launcher.merging.checkpoint import Fusion
from launcher.merging.placement import Placed, Placement
from launcher.merging.tensors import ANEW, Buffers, Spec, Stored, blocks
from launcher.merging.writing import DtypeOf, Merged, Piece

Edit = Callable[[slice, torch.Tensor], torch.Tensor]
"""From some rows and the base's values in them, to their values under one adapter."""


def why_not(placement: Placement) -> str | None:
    base = placement.base
    if base.why_unmatched:
        return base.why_unmatched
    for adapter in placement.adapters:
        for name, layer in adapter.layers.items():
            if not layers.can_probe(layer):
                return f"{name} is part of a {type(layer.get_base_layer()).__name__}"
        for fusion in {f for name, f in base.fusions.items() if adapter.touches(name)}:
            try:
                keys = base.unfuse(base.fuse(fusion, base.placeholders(fusion))).keys()
            except CHANGED:
                return "this release of transformers does not tell how it stores fused tensors"
            if keys != set(fusion.keys):
                return f"{fusion.first_name} cannot be stored as the base stores it"
    return placement.why_not_streamed


class Stream:
    def __init__(self, placement: Placement, device: str) -> None:
        self.placement, self.device = placement, device
        self.base, self.adapters = placement.base, placement.adapters
        self.probe_seconds: list[float] = []
        self._waiting: dict[tuple[int, str], torch.Tensor] = {}
        """The other tensors of a layer that was merged whole, until their turn."""

    def plan(self, dtype_of: DtypeOf) -> Merged:
        base = self.base
        untied = any(self._parts(names) for name, names in base.ties.items() if name == names[0])
        merged = Merged({}, {}, [], self.exact, untied, probe_seconds=self.probe_seconds)
        done: set[str] = set()
        for name, shape in base.shapes.items():
            if fusion := base.fusions.get(name):
                if name == fusion.first_name:
                    self._plan_fusion(merged, fusion, dtype_of)
                    done.update(fusion.keys)
                continue
            source = base.source(name)
            # Of tied names, one is stored. Once untied, all have to be.
            if name not in base.keys and not (untied if source else self._touched(name)):
                continue
            done.add(base.keys.get(name, name))
            key = self._output_key(name)
            merged.layout[key] = Spec(dtype_of(name, source.dtype if source else None), shape)
            if source and base.holds(name) and not self._touched(name):
                merged.light[key] = partial(_copy, key, source)
            else:
                if self._by_rows(name):
                    merged.light[key] = partial(self.pieces, name, key, True)
                else:
                    merged.heavy.append(partial(self.pieces, name, key))
                merged.changing.append(partial(self._apart, Stream.pieces, name, key))
                if saved := self._saved_whole(name):
                    merged.copies[key] = saved
        # What this class does not load stays for those that do, unless it was the old head.
        for key, source in base.stored.items():
            if key not in done and not self.placement.new_head:
                merged.layout[key] = Spec(dtype_of(key, source.dtype), source.shape)
                merged.light[key] = partial(_copy, key, source)
        return merged

    def _plan_fusion(self, merged: Merged, fusion: Fusion, dtype_of: DtypeOf) -> None:
        sources = {key: self.base.stored[key] for key in fusion.keys}
        merged.layout |= {key: Spec(dtype_of(key, s.dtype), s.shape) for key, s in sources.items()}
        if any(map(self._touched, fusion.names)):
            merged.heavy.append(partial(self._fused_pieces, fusion))
            merged.changing.append(partial(self._apart, Stream._fused_pieces, fusion))
        else:
            merged.light |= {key: partial(_copy, key, source) for key, source in sources.items()}

    def _apart(self, work: Callable[..., Iterator[Piece]], *arguments: object) -> Iterator[Piece]:
        """Out of turn, which here would leave the layer's other tensors waiting in memory."""
        return work(Stream(self.placement, self.device), *arguments)

    def _output_key(self, name: str) -> str:
        # A bare encoder's keys need the prefix once a head lies beside them.
        key = self.base.keys.get(name, name)
        return name if self.placement.new_head and name.endswith(f".{key}") else key

    def _saved_whole(self, name: str) -> Stored | None:
        """The adapter's own tensor, where that is the result and so no layer is probed for it."""
        adapter = self.adapters[0]
        if [a.files.weight for a in self.adapters] != [1.0]:
            return None
        if name in adapter.layers and (name.endswith(".weight") or not self._by_rows(name)):
            return None
        return adapter.replaced.get(name)

    def _touched(self, name: str) -> bool:
        return any(adapter.touches(name) for adapter in self.adapters)

    def _by_rows(self, name: str) -> bool:
        return name not in self.base.fusions and all(
            layers.works_by_rows(a.layers[name]) for a in self.adapters if name in a.layers
        )

    def _parts(self, names: list[str]) -> bool:
        """Whether tensors that are tied in the base differ after the merge."""
        if len(names) == 1 or not any(map(self._touched, names)):
            return False
        by_rows = all(map(self._by_rows, names))
        return any(
            torch.dist(first.values, other.values) > 1e-6 * first.values.norm()
            for first, *others in zip(*(self.pieces(n, n, by_rows) for n in names), strict=True)
            for other in others
        )

    def exact(self, name: str) -> torch.Tensor | None:
        base = self.base
        if name not in base.shapes or not (
            base.holds(name) or base.source(name) or self._touched(name)
        ):
            return None
        return next(self.pieces(name, name, by_rows=False)).values

    def pieces(
        self, name: str, key: str, by_rows: bool = True, buffers: Buffers = ANEW
    ) -> Iterator[Piece]:
        """The base plus each adapter's change to it, weighted."""
        shape, source = self.base.shapes[name], self.base.source(name)
        edits = [
            (a.files.weight, self._edit(a, name, buffers)) for a in self.adapters if a.touches(name)
        ]
        everything = slice(0, shape[0] if shape else 1)
        # A new head or token has no base to add to, so there the weights make a mean.
        first_new = 0 if source is None else (source.shape or (1,))[0]
        if name in self.base.fusions:
            first_new = everything.stop
        for rows in blocks(shape) if by_rows and self._by_rows(name) else [everything]:
            values = before = self.base.read(name, rows, buffers)
            if [weight for weight, _ in edits] == [1.0]:
                values = edits[0][1](rows, before)
            elif edits:
                change = sum(
                    (weight * (edit(rows, before) - before) for weight, edit in edits),
                    torch.zeros(()),
                )
                if rows.stop > first_new:
                    if not (total := sum(weight for weight, _ in edits)):
                        raise InputError(
                            f"The weights add up to 0, so the new values of {name} have no mean."
                        )
                    change[max(first_new - rows.start, 0) :] /= total
                values = before + change
            yield Piece(key, rows.start, values, before)

    def _edit(self, adapter: Placed, name: str, buffers: Buffers) -> Edit:
        def start(rows: slice, before: torch.Tensor) -> torch.Tensor:
            return adapter.replaced[name].read(rows).float() if name in adapter.replaced else before

        layer = adapter.layers.get(name)
        if layer is None or (layers.works_by_rows(layer) and not name.endswith(".weight")):
            return start
        if layers.works_by_rows(layer):
            merge_rows = self._load(adapter, name).by_rows(buffers)
            return lambda rows, before: merge_rows(rows, start(rows, before))
        return lambda rows, before: self._merge_whole(adapter, name, start(rows, before))

    def _load(self, adapter: Placed, name: str) -> layers.Layer:
        return layers.Layer(
            name, adapter.layers[name], adapter.values, self.device, self.probe_seconds
        )

    def _merge_whole(self, adapter: Placed, name: str, values: torch.Tensor) -> torch.Tensor:
        if (id(adapter), name) not in self._waiting:
            names = [n for n, layer in adapter.layers.items() if layer is adapter.layers[name]]
            tensors = {name: values} | {
                n: adapter.replaced[n].read().float()
                if n in adapter.replaced
                else self.base.read(n)
                for n in names
                if n != name
            }
            module = name.rpartition(".")[0] + "."
            merged = self._load(adapter, name).merge(
                {n.removeprefix(module): t for n, t in tensors.items()}
            )
            self._waiting |= {(id(adapter), module + n): tensor for n, tensor in merged.items()}
        return self._waiting.pop((id(adapter), name))

    def _fused_pieces(self, fusion: Fusion) -> Iterator[Piece]:
        fused = {name: next(self.pieces(name, name)).values for name in fusion.names}
        parts = self.base.unfuse(dict(fused))
        if not all(t.equal(fused[name]) for name, t in self.base.fuse(fusion, parts).items()):
            raise RunError(f"{fusion.first_name} would not load as it was merged.")
        for key, values in parts.items():
            yield Piece(key, 0, values, self.base.stored[key].read().float())


def _copy(key: str, source: Stored, buffers: Buffers) -> Iterator[Piece]:
    return (Piece(key, rows.start, source.read(rows, buffers)) for rows in blocks(source.shape))
