"""How a checkpoint stores each matrix, going by its quantisation config.

A load never asks this: it goes by the tensors that it finds. A config's lists can be incomplete, so this is a forecast.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from phalanx.errors import ConfigError
from phalanx.formats.quantization_config import quantization_of
from phalanx.shard.weights.quantization import modelopt

_BASE = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
"""Tools disagree about these prefixes, so names are compared without them."""
_SELDOM_QUANTISED = re.compile(
    r"(^|\.)(\w*embed\w*|wte|lm_head|output|(shared_expert_)?gate|router.*|weights_proj|eh_proj|mtp\.fc)$"
)
"""Embeddings, the output matrix, routers, an indexer's weights of heads, and a prediction head's first matrix.

They are dense, unless the config names them.
"""
_ONE_EXPERT = re.compile(r"experts\W+\d|experts\\?\.[(\[]")


class Form(NamedTuple):
    kind: Literal["awq", "gptq", "int", "fp8", "nvfp4", "mxfp4"]
    bits: int = 8
    group_size: int = -1
    """The inputs that share a scale; -1 is all of them."""
    block_rows: int = 1
    is_shuffled: bool = False
    """Whether a group's inputs are scattered, as after quantising in the order of activations."""
    is_symmetric: bool = False


_Rule = Callable[[str], Form | None]


class Forms:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """`read_scheme` must have accepted the config."""
        settings = quantization_of(config) or {}
        try:
            rule = _rule(settings)
        except (TypeError, ValueError, AttributeError, re.error) as error:
            raise ConfigError(f"The model's quantization_config has a value of the wrong kind: {error}.") from None
        self.of: _Rule = functools.cache(rule)
        """A module's form, or None if it is dense."""
        self.names_single_experts = bool(_ONE_EXPERT.search(str(settings)))


def _rule(settings: Mapping[str, Any]) -> _Rule:
    if not settings:
        return lambda name: None
    lists = "exclude_modules", "ignore", "modules_to_not_convert", "ignored_layers"
    is_left_out = _matcher(pattern for key in lists for pattern in settings.get(key) or ())
    own = _METHODS.get(str(settings.get("quant_method")).lower(), _fp8)(settings)
    return lambda name: None if is_left_out(name) else own(name)


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A pattern is a module, a parent or a tail of its name, with * for anything; or `re:` and a regular expression."""
    globs, expressions = [], []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(re.compile(pattern[3:]))
        else:
            globs.append(re.escape(_BASE.sub("", pattern)).replace(r"\*", ".*"))
    globbed = re.compile(rf"(?:^|\.)(?:{'|'.join(globs) or '(?!)'})(?:\.|$)")
    return lambda name: bool(globbed.search(name)) or any(each.match(name) for each in expressions)


def _usually(form: Form | None) -> _Rule:
    return lambda name: None if _SELDOM_QUANTISED.search(name) else form


def _fp8(settings: Mapping[str, Any]) -> _Rule:
    rows, columns = settings.get("weight_block_size") or (1, -1)
    usual = _usually(Form("fp8", 8, int(columns), int(rows)))
    # ModelOpt can requantise some modules of an FP8 checkpoint.
    listed = _listed_by_modelopt(settings)
    return lambda name: listed(name) or usual(name)


def _mxfp4(settings: Mapping[str, Any]) -> _Rule:
    return lambda name: Form("mxfp4", 4) if ".experts." in name else None


def _group_size(settings: Mapping[str, Any]) -> int:
    return int(settings.get("group_size") or settings.get("q_group_size") or 128)


def _awq(settings: Mapping[str, Any]) -> _Rule:
    return _usually(Form("awq", 4, _group_size(settings)))


def _gptq(settings: Mapping[str, Any]) -> _Rule:
    def form(own: Mapping[str, Any]) -> Form:
        is_shuffled = bool(own.get("desc_act")) and not own.get("static_groups")
        return Form("gptq", int(own["bits"]), _group_size(own), is_shuffled=is_shuffled)

    rules = [
        (re.compile(re.sub(r"^[+-]:", "", key)), None if key.startswith("-:") else form({**settings, **(own or {})}))
        for key, own in (settings.get("dynamic") or {}).items()
    ]
    usual = _usually(form(settings))

    def rule(name: str) -> Form | None:
        default = usual(name) or (form(settings) if settings.get("lm_head") and name.endswith("lm_head") else None)
        return default and next((own for pattern, own in rules if pattern.match(name)), default)

    return rule


def _compressed(settings: Mapping[str, Any]) -> _Rule:
    """A group that names a module wins over one for every Linear."""
    named, of_linears = [], None
    for group in (settings.get("config_groups") or {}).values():
        form, targets = _compressed_form(group.get("weights")), group.get("targets") or ["Linear"]
        named.append((_matcher(targets), form))
        of_linears = of_linears or (form if "Linear" in targets else None)
    usual = _usually(of_linears)
    return lambda name: next((form for matches, form in named if matches(name)), usual(name))


def _compressed_form(weights: Mapping[str, Any] | None) -> Form | None:
    if not weights:
        return None
    bits = weights.get("num_bits", 8)
    rows, columns = map(int, weights.get("block_structure") or (1, weights.get("group_size") or -1))
    if weights.get("type", "int") == "int":
        is_shuffled = weights.get("actorder") in (True, "group", "dynamic")
        return Form("int", bits, columns, rows, is_shuffled, bool(weights.get("symmetric", True)))
    return Form("fp8", 8, columns, rows) if bits == 8 else Form("nvfp4" if columns == 16 else "mxfp4", 4)


def _modelopt(settings: Mapping[str, Any]) -> _Rule:
    usual, listed = _usually(_modelopt_form(settings)), _listed_by_modelopt(settings)
    return lambda name: listed(name) or usual(name)


def _modelopt_form(settings: Mapping[str, Any]) -> Form | None:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm == "FP8_PB_WO":
        block = modelopt.fp8_block(settings)
        return Form("fp8", 8, block, block)
    if algorithm in modelopt.FP8_ALGORITHMS:
        return Form("fp8")
    return Form("nvfp4", 4) if algorithm in modelopt.NVFP4_ALGORITHMS else None


def _listed_by_modelopt(settings: Mapping[str, Any]) -> _Rule:
    """A key of `quantized_layers` is a module, or a parent such as all of a layer's experts."""
    layers = settings.get("quantized_layers") or {}
    listed = {_BASE.sub("", name): _modelopt_form(own) for name, own in layers.items()}

    def rule(name: str) -> Form | None:
        name = _BASE.sub("", name)
        while name and name not in listed:
            name = name.rpartition(".")[0]
        return listed.get(name)

    return rule


_METHODS: dict[str, Callable[[Mapping[str, Any]], _Rule]] = {
    "awq": _awq,
    "compressed-tensors": _compressed,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
