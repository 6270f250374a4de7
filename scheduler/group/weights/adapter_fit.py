"""Whether an adapter fits the matrices that the ranks have."""

from collections.abc import Iterable, Mapping

from phalanx.errors import ConfigError
from phalanx.formats.module_names import module_key
from phalanx.formats.peft import Adapter
from phalanx.protos import shard_pb2 as pb

Matrices = Mapping[str, tuple[int, int]]
"""The inputs and outputs of each matrix that can take an adapter, by its `module_key`."""


def list_matrices(reported: Iterable[pb.Adaptable]) -> Matrices:
    return {
        module_key(each.name.replace("*", str(layer))): (each.inputs, each.outputs)
        for each in reported
        for layer in each.layers or [0]
    }


def check_fit(adapter: Adapter, matrices: Matrices) -> None:
    if not matrices:
        raise ConfigError(f"The adapter {adapter.name!r} cannot be used: no matrix of this model can take an adapter.")
    seen = set()
    for module in adapter.modules:
        changes, key = f"The adapter {adapter.name!r} changes {module.name:.200}", module_key(module.name)
        if key not in matrices:
            kinds = ", ".join(sorted({name.rpartition(".")[2] for name in matrices}))
            raise ConfigError(f"{changes}, which this model lacks or cannot adapt. Its layers can adapt {kinds}.")
        inputs, outputs = matrices[key]
        if (module.inputs, module.outputs) != (inputs, outputs):
            raise ConfigError(
                f"{changes} with {module.inputs:,} inputs and {module.outputs:,} outputs, and the model's has "
                f"{inputs:,} and {outputs:,}. It was trained on another model."
            )
        if key in seen:
            raise ConfigError(f"{changes} twice, under two names.")
        seen.add(key)
