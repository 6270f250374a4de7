"""Describes loaded weights in JSON, and rebuilds them around the chunks that hold their tensors.

A value is a JSON scalar, or a list that starts with its kind. Only plain data can be described: tensors, containers,
and the dataclasses and named tuples of `phalanx`. So, unlike a pickle, a manifest can name no other code to run.
"""

import copy
import importlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.experts import Experts
from phalanx.kernels.ops import Weight
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.packer import ChunkPacker
from phalanx.shard.held.places import Ints, Places

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "Counter": Counter}


def describe(parts: Mapping[str, object], packer: ChunkPacker, given: Mapping[str, object]) -> dict[str, Any]:
    """Copies into chunks the tensors that are not there yet. A reader must supply its own for the `given` objects."""
    writer = _Describer(packer, given)
    return {"parts": {name: writer.value(part) for name, part in parts.items()}, "objects": writer.objects}


class _Describer:
    def __init__(self, packer: ChunkPacker, given: Mapping[str, object]) -> None:
        self.objects: list[Any] = []
        """Tensors and records, each once, however many others refer to it."""
        self._packer = packer
        self._known: dict[int, list[Any]] = {id(part): ["given", name] for name, part in given.items()}

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if (kind := type(value)) in _SEQUENCES.values():
            return [kind.__name__, *map(self.value, value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *([self.value(key), self.value(item)] for key, item in value.items())]
        if isinstance(value, range):
            return ["range", value.start, value.stop, value.step]
        if id(value) not in self._known:
            self.objects.append(self._tensor(value) if isinstance(value, Tensor) else self._record(value))
            self._known[id(value)] = ["object", len(self.objects) - 1]
        return self._known[id(value)]

    def _tensor(self, tensor: Tensor) -> list[Any]:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if not tensor.numel():
            return ["empty", dtype, list(tensor.shape), tensor.is_cpu]
        return ["tensor", self._place(self._packer.keep(tensor).data_ptr()), dtype, list(tensor.shape), tensor.stride()]

    def _record(self, record: Any) -> list[Any]:
        if not _is_record(kind := type(record)):
            raise CannotHoldError(f"the model's weights include a {kind.__qualname__}, which is not plain data")
        values = {}
        for name in [field.name for field in fields(record)] if is_dataclass(record) else record._fields:
            part = getattr(record, name)
            if isinstance(record, Experts) and name == "weights":
                values[name] = self._alike(part)
            elif isinstance(record, Experts) and name == "addresses" and part.numel():
                values[name] = ["addresses", [self._runs(column) for column in part.T.tolist()]]
            else:
                values[name] = self.value(part)
        return ["record", kind.__module__, kind.__qualname__, values]

    def _alike(self, weights: Sequence[Weight]) -> list[Any]:
        """Experts differ only in their places, and a large model has tens of thousands."""
        names = [name for name, part in vars(weights[0]).items() if isinstance(part, Tensor) and part.numel()]
        columns = {name: self._runs([getattr(weight, name).data_ptr() for weight in weights]) for name in names}
        return ["alike", self.value(weights[0]), len(weights), columns]

    def _runs(self, addresses: Sequence[int]) -> list[list[int]]:
        """The first place, the step and the count of each run of evenly spaced addresses."""
        runs: list[list[int]] = []
        for place in map(self._place, addresses):
            if runs and runs[-1][2] == 1:
                runs[-1][1] = place - runs[-1][0]
            if runs and place == runs[-1][0] + runs[-1][1] * runs[-1][2]:
                runs[-1][2] += 1
            else:
                runs.append([place, 0, 1])
        return runs

    def _place(self, address: int) -> int:
        if not (place := self._packer.places.of(address)) and address:
            raise CannotHoldError(self._packer.problem or "some experts were packed outside the shared memory")
        return place


class Manifest:
    """Stands in for a checkpoint. It copies no weight."""

    def __init__(self, description: Mapping[str, Any], places: Places, device: torch.device) -> None:
        self._parts, self._described = description["parts"], description["objects"]
        self._places, self._device = places, device
        self._objects: dict[int, Any] = {}
        self._given: dict[str, object] = {}
        self._prefix = ""

    def under(self, prefix: str) -> "Manifest":
        """For the parts, and the given objects, whose names were described with this prefix."""
        view = copy.copy(self)
        view._prefix = prefix
        return view

    def get(self, name: str, **given: object) -> Any:
        """None if there is no such part."""
        self._given |= {self._prefix + key: part for key, part in given.items()}
        return self._value(self._parts.get(self._prefix + name))

    def _value(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        match value:
            case ["object", index]:
                if index not in self._objects:
                    self._objects[index] = self._value(self._described[index])
                return self._objects[index]
            case ["tensor", place, dtype, shape, strides]:
                return self._places.tensor(place, getattr(torch, dtype), shape, strides)
            case ["record", module, name, values]:
                return _record_type(module, name)(**{field: self._value(part) for field, part in values.items()})
            case ["empty", dtype, shape, is_cpu]:
                return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if is_cpu else self._device)
            case ["alike", first, count, columns]:
                return _ExpertWeights(self._value(first), count, columns, self._places)
            case ["addresses", columns]:
                places = np.stack(list(map(_expanded, columns)), 1)
                return torch.from_numpy(self._places.addresses(places)).to(self._device)
            case ["given", name]:
                return self._given[name]
            case ["range", *bounds]:
                return range(*bounds)
            case [kind, *items] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({self._value(key): self._value(item) for key, item in items})
        return _SEQUENCES[value[0]](map(self._value, value[1:]))


class _ExpertWeights(Sequence[Weight]):
    """Makes an expert's `Weight` on first use. The fast kernels want only the first one and the table of addresses."""

    def __init__(self, first: Weight, count: int, columns: Mapping[str, list[list[int]]], places: Places) -> None:
        self._made, self._count, self._columns, self._places = {0: first}, count, columns, places

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(expert := range(self._count)[index], range):
            return [self[each] for each in expert]
        if expert not in self._made:
            first, parts = self._made[0], dict[str, Any]()
            for name, runs in self._columns.items():
                like = getattr(first, name)
                parts[name] = self._places.tensor(int(_expanded(runs)[expert]), like.dtype, like.shape, like.stride())
            self._made[expert] = replace(first, **parts)
        return self._made[expert]


def _expanded(runs: Sequence[Sequence[int]]) -> Ints:
    return np.concatenate([first + step * np.arange(count) for first, step, count in runs])


def _is_record(kind: object) -> bool:
    is_ours = isinstance(kind, type) and kind.__module__.startswith("phalanx.")
    return is_ours and (is_dataclass(kind) or hasattr(kind, "_fields"))


def _record_type(module: str, name: str) -> Any:
    kind = getattr(importlib.import_module(module), name, None) if module.startswith("phalanx.") else None
    if not _is_record(kind):
        raise ValueError(f"The manifest of the held weights names {module}.{name}, which is not a record of Phalanx.")
    return kind
