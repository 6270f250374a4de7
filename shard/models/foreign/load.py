"""Builds transformers' model with no weights, and fills it with one rank's share."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from phalanx.errors import ConfigError
from phalanx.kernels.ops import Weight
from phalanx.shard.models.architecture import Architecture, ExpertNames
from phalanx.shard.models.foreign import modules
from phalanx.shard.models.foreign.config import open_config
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixture import Bank
from phalanx.shard.models.tying import find_tied
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import ALIGNMENT
from phalanx.shard.weights.partition import split

_ATTENTION = "phalanx"
_EXPERT_LAYOUTS = (
    ExpertNames("", ("{}.gate_proj", "{}.up_proj"), "{}.down_proj"),
    ExpertNames("", ("{}.w1", "{}.w3"), "{}.w2"),
    ExpertNames("", ("gate_up_proj",), "down_proj", stacked=True),
)


@dataclass(frozen=True)
class ModuleWeights:
    """What one of transformers' modules is filled with. A table, a matrix or a bank replaces the module with ours."""

    table: tuple[Weight, int] | None = None
    """With its first token."""
    matrix: tuple[Weight, Sequence[int]] | None = None
    """With each rank's count of outputs."""
    bank: Bank | None = None
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    """Only those that the checkpoint has."""
    cache_scales: tuple[float, float] = (1.0, 1.0)


def build(model: Architecture, attention: modules.PagedAttention) -> Any:
    """The network's parameters are on the meta device. Buffers, such as RoPE's frequencies, are computed as usual."""
    from transformers import AttentionInterface, AutoModelForCausalLM

    builder = threading.get_ident()

    def without_memory(_: nn.Module, __: str, parameter: nn.Parameter | None) -> Any:
        # The hook is the whole process's, and an update builds on a thread of its own.
        if threading.get_ident() != builder or parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), False)

    AttentionInterface.register(_ATTENTION, _attend)
    with register_module_parameter_registration_hook(without_memory):
        config = open_config(model.foreign_config or {})
        network = AutoModelForCausalLM.from_config(config, attn_implementation=_ATTENTION, dtype=torch.float32)
    for module in network.modules():
        module.paged_attention = attention
    return network.eval()


def _attend(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return module.paged_attention(query, key, value, module.cache_scales, **options), None


def fill(network: Any, weights: Mapping[str, ModuleWeights], holder: modules.ContextHolder) -> None:
    for path, module in list(network.named_modules()):
        own = weights[path]
        module.cache_scales = own.cache_scales
        if own.table:
            network.set_submodule(path, modules.Embedding(holder, *own.table))
        elif own.matrix:
            network.set_submodule(path, modules.Linear(holder, *own.matrix))
        elif own.bank:
            network.set_submodule(path, modules.ForeignExperts(holder, own.bank))
        else:
            for name, values in own.parameters.items():
                setattr(module, name, nn.Parameter(values, requires_grad=False))
            # A module may write to its buffers, so they are copies.
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, own.buffers.get(name, buffer).to(holder.ops.device, copy=True))


class ModuleReader:
    def __init__(self, network: Any, reader: WeightReader) -> None:
        model, checkpoint, slicer = reader.model, reader.checkpoint, reader.slicer
        self._model, self._checkpoint = model, checkpoint
        self._reader = reader
        self._slicer, self._mlps, self._ops = slicer, reader.mlps, reader.share.ops
        self._stored = _stored_names(network, checkpoint)
        self._paths = {module: path for path, module in network.named_modules()}
        self._embedding, self._output = network.get_input_embeddings(), network.get_output_embeddings()
        self._tied_table: Weight | None = None
        for pattern in network._keys_to_ignore_on_load_unexpected or ():
            checkpoint.unused += f"|{pattern}"
        self._table_name, self._head = (self._name(self._paths[m]) for m in (self._embedding, self._output))
        if model.tied_embeddings and not slicer.matrices.is_packed(self._head):
            shape = self._output.weight.shape
            ours = split(shape[0], slicer.size, ALIGNMENT)[slicer.rank]
            table, head = f"{self._table_name}.weight", f"{self._head}.weight"
            found = find_tied(checkpoint, table, head, shape, ours, self._ops.dtype)
            self._table_name, self._head = (name.removesuffix(".weight") for name in found)
        self._stored[self._paths[self._embedding]] = self._table_name

    def read(self) -> dict[str, ModuleWeights]:
        """By path."""
        weights = {}
        for module in sorted(self._paths, key=lambda module: module is not self._embedding):
            path = self._paths[module]
            # Only a step shows which modules attend, so each module that could gets its scales.
            is_attention = "attention" in type(module).__name__.lower() or path.endswith(("attn", "attention"))
            scales = self._reader.cache_scales(self._name(path)) if is_attention else (1.0, 1.0)
            if module is self._embedding and type(module) is nn.Embedding:
                own = self._table(path, module)
            elif type(module) is nn.Linear:
                own = self._linear(path, module)
            elif _holds_experts(module):
                own = self._experts(path, module)
            else:
                own = self._whole(path, module)
            weights[path] = replace(own, cache_scales=scales)
        return weights

    def _name(self, path: str) -> str:
        """The checkpoint's name for a module."""
        return self._stored.get(path, path)

    def _table(self, path: str, module: nn.Embedding) -> ModuleWeights:
        slicer, shape = self._slicer, (module.num_embeddings, module.embedding_dim)
        ours = split(shape[0], slicer.size, ALIGNMENT)[slicer.rank]
        is_shared = self._head == self._table_name and self._ops.multiplies_tables
        table = slicer.matrices.pack_table(
            slicer.matrices.read_table(f"{self._name(path)}.weight", shape, ours), is_shared
        )
        self._tied_table = table if is_shared else None
        return ModuleWeights(table=(table, ours.start))

    def _linear(self, path: str, module: nn.Linear) -> ModuleWeights:
        slicer, matrices, (rows, columns) = self._slicer, self._slicer.matrices, module.weight.shape
        is_tied = module is self._output and self._model.tied_embeddings
        shares = split(rows, slicer.size, ALIGNMENT) if rows >= slicer.size * ALIGNMENT or is_tied else []
        ours, name = shares[slicer.rank] if shares else range(rows), self._name(path)
        bias = None if module.bias is None else matrices.read_dense(f"{name}.bias", (rows,), ours)
        if is_tied and self._tied_table and bias is None:
            packed = self._tied_table
        else:
            name = self._head if is_tied else name
            packed = matrices.pack_whole(matrices.read(name, (rows, columns), ours, range(columns)), bias)
            # An adapter names transformers' module, whatever the checkpoint calls it.
            packed = packed if module is self._output else slicer.adaptable(packed, [(path, rows, ours)], columns)
        return ModuleWeights(matrix=(packed, list(map(len, shares))))

    def _experts(self, path: str, module: Any) -> ModuleWeights:
        count, _, width = module.down_proj.shape
        is_plain = type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
        if (
            not is_plain
            or len(list(module.parameters())) != 2
            or ("_apply_gate" in vars(type(module)) and _has_own_gate(module))
        ):
            raise ConfigError(
                f"The model is not supported: the experts of {type(module).__name__} are not plain SiLU MLPs."
            )
        prefix = f"{self._name(path)}."
        names = self._mlps.find_layout(prefix, _EXPERT_LAYOUTS, count)
        return ModuleWeights(bank=self._mlps.bank(prefix, names, count, width))

    def _whole(self, path: str, module: nn.Module) -> ModuleWeights:
        """Norms, learned positions and the like, which every rank holds."""
        ops, prefix = self._ops, f"{self._name(path)}." * bool(path)
        parameters, buffers = {}, {}
        for name, parameter in module.named_parameters(recurse=False):
            parameters[name] = ops.keep(ops.vector(self._checkpoint.read(prefix + name, tuple(parameter.shape))))
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set and self._checkpoint.has(prefix + name):
                stored = self._checkpoint.layout(prefix + name).dtype
                values = self._checkpoint.read(prefix + name, tuple(buffer.shape), dtypes=[stored])
                buffers[name] = values.to(buffer.dtype, copy=True)
        return ModuleWeights(parameters=parameters, buffers=buffers)


def _holds_experts(module: nn.Module) -> bool:
    own = dict(module.named_parameters(recurse=False))
    return {"gate_up_proj", "down_proj"} <= own.keys() and own["down_proj"].dim() == 3


def _has_own_gate(module: Any) -> bool:
    """transformers gives every class of experts the usual gate, unless it defines another."""
    return bool(type(module)._apply_gate.__qualname__.startswith(type(module).__name__))


def _stored_names(network: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """Each module's name in the checkpoint. transformers has renamed some since they were published."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    rules = get_model_conversion_mapping(network)
    paths, found = {path for path, _ in network.named_modules()}, dict[str, str]()
    for stored in checkpoint.names:
        name = stored
        for rule in rules:
            name = rule.rename_source_key(name)[0] if isinstance(rule, WeightRenaming) else name
        # An expert that is a module in the checkpoint is a part of one here.
        for dropped in (1, 3):
            module, theirs = name.rsplit(".", dropped)[0], stored.rsplit(".", dropped)[0]
            for path in {module, f"{network.base_model_prefix}.{module}"} & paths:
                found.setdefault(path, theirs)
    return found
