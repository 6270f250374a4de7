"""Writes quantised checkpoints. tests/shard/weights holds this code, or our readers, to the formats' own packers."""

import json
import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from phalanx.kernels.cpu.memory import Slabs
from phalanx.kernels.cpu.ops import CpuOps
from tests.shard.stand_ins import new_runner


def _words(codes, bits, order=None):
    """Packs the last dimension."""
    lanes = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (lanes << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def pack(format, codes, zeros, scales, groups, bits=4):
    """The tensors of one matrix. Codes are [rows, columns], and zeros and scales [rows, groups]."""
    if format == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": _words(codes.T, 4, order),
            "qzeros": _words(zeros.T, 4, order),
            "scales": scales.T.contiguous(),
        }
    return {
        "qweight": _words(codes, bits).T.contiguous(),
        "qzeros": _words((zeros.T.long() - int(format == "gptq")) % 2**bits, bits),
        "scales": scales.T.contiguous(),
        "g_idx": groups.int(),
    }


def round_to_nearest(matrix, groups, bits=4):
    """Codes, zeros and scales that span each group, and the matrix that they stand for."""
    grouped, top = matrix.float()[:, groups.argsort(stable=True)].unflatten(1, (int(groups.max()) + 1, -1)), 2**bits - 1
    low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
    scales = ((high - low) / top).clamp(min=1e-6).half()
    zeros = (-low / scales).round().clamp(0, top)
    codes = (matrix.float() / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups]


def save_packed(source, folder, format, group_size, shuffled=False, bits=4, left_dense=()):
    """Packs the layers of a model with one safetensors file. Returns its tensors as the packed ones stand for them.

    Matrices whose names contain a string of `left_dense` are not packed.
    """
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    dense, packed = load_file(source / "model.safetensors"), {}
    for name, matrix in dense.items():
        if ".layers." not in name or matrix.dim() != 2 or any(part in name for part in left_dense):
            packed[name] = matrix
            continue
        groups = torch.arange(matrix.shape[1]) // group_size
        if shuffled:
            # Like GPTQ's activation order, which is the same for projections of one input.
            groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(len(groups)))]
        *parts, dense[name] = round_to_nearest(matrix, groups, bits)
        packed |= {name.replace("weight", key): part for key, part in pack(format, *parts, groups, bits).items()}
    save_file(packed, folder / "model.safetensors")
    settings = {"quant_method": format.removesuffix("_v2"), "bits": bits, "group_size": group_size}
    settings |= {"version": "GEMM"} if format == "awq" else {"desc_act": shuffled, "checkpoint_format": format}
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return dense


def weight_bytes(folder, quantization=""):
    """The memory that one CPU shard takes for the model's matrices, with none of them compact."""
    with mock.patch.object(Slabs, "empty", autospec=True, side_effect=Slabs.empty) as empty:
        new_runner(folder, CpuOps(torch.bfloat16, 1, compacts=False), quantization=quantization)
    return sum(count * dtype.itemsize for (_, count, dtype), _ in empty.call_args_list)


def to_nvfp4(matrix, divides=False):
    """A module's tensors as ModelOpt names them, or with `divides` as compressed-tensors does, and their values."""
    levels, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), matrix.unflatten(1, (-1, 16))
    whole = matrix.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / (6 * whole)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * whole
    sizes = torch.bucketize(groups.abs() / steps, (levels[1:] + levels[:-1]) / 2)
    codes = (sizes + 8 * (groups < 0)).flatten(1).byte()
    pairs = codes[:, 0::2] + 16 * codes[:, 1::2]
    names = ("weight_packed", "weight_global_scale") if divides else ("weight", "weight_scale_2")
    parts = {names[0]: pairs, "weight_scale": scales, names[1]: 1 / whole[None] if divides else whole}
    return parts, (levels[sizes] * groups.sign() * steps).flatten(1)


def to_fp8(matrix):
    """Like `to_nvfp4`, with one scale for the tensor."""
    scale = matrix.abs().max() / 448
    codes = (matrix / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale
