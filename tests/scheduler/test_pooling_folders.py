"""How a model's files and vLLM's flags decide whether it pools, and how."""

import json

import pytest

from phalanx.errors import ConfigError
from phalanx.formats.sentence_model import DenseModule, Pooling, PoolingFlags, read_pooling

BERT = {"model_type": "bert", "hidden_size": 8, "vocab_size": 50, "max_position_embeddings": 512}
ROBERTA = BERT | {"model_type": "xlm-roberta", "max_position_embeddings": 514}
LLAMA = BERT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
RERANKER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
OWN_CODE = LLAMA | {"auto_map": {"AutoModel": "modeling_own.LlamaModel"}}
MEAN = ("Pooling", {"pooling_mode": "mean"})
WHOLE, OWN = "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture
def read(tmp_path):
    def read(config, modules=(), files=None, **flags):
        listed, files = [{"type": "sentence_transformers.models.Transformer", "path": ""}], dict(files or {})
        for index, (kind, settings) in enumerate(modules, 1):
            listed.append({"type": f"sentence_transformers.models.{kind}", "path": str(index)})
            files[f"{index}/config.json"] = settings
        for name, content in (({"modules.json": listed} if modules else {}) | files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(content))
        return read_pooling(str(tmp_path), None, config, PoolingFlags(**flags), {"no": 3, "yes": 4}.get)

    return read


def test_the_modules_are_followed_in_order(read):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "include_prompt": False}
    dense = {"in_features": 16, "out_features": 6, "bias": False, "use_residual": True}
    files = {
        WHOLE: {"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 4},
        OWN: {"max_seq_length": 128, "do_lower_case": True},
    }
    pooling = read(BERT, [("Pooling", flags), ("Dropout", {}), ("Dense", dense), ("Normalize", {})], files)
    assert pooling == Pooling(
        *("embed", 6, ("cls", "mean"), True, (DenseModule("3", 16, 6, False, "tanh", True),)),
        normalize=True,
        dimensions=4,
        prompts={"query": "q: "},
        default_prompt_name="query",
        include_prompt=False,
        max_length=128,
        lower_case=True,
    )
    assert Pooling.from_json(pooling.to_json()) == pooling


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        (LLAMA, {}, None),
        (LLAMA, {"files": {"modules.json": {"of": "another program"}}}, None),
        (LLAMA, {"files": {"modules.json": [{"type": "sentence_transformers.models.Transformer", "path": ""}]}}, None),
        (OWN_CODE | {"auto_map": None}, {"modules": [MEAN]}, {"task": "embed"}),
        (OWN_CODE, {"runner": "pooling"}, {"task": "embed"}),
        (LLAMA, {"modules": [MEAN], "runner": "generate"}, None),
        (LLAMA, {"modules": [MEAN]}, {"task": "embed", "modes": ("mean",), "is_encoder": False}),
        (LLAMA, {"runner": "pooling"}, {"task": "embed", "modes": ("lasttoken",), "normalize": False}),
        (LLAMA, {"convert": "classify"}, {"head": "tokens", "true_token_id": 4, "false_token_id": 3}),
        (LLAMA, {"modules": [("LogitScore", {"true_token_id": 7})]}, {"true_token_id": 7, "activation": "sigmoid"}),
        (
            LLAMA,
            {"modules": [MEAN], "files": {OWN: {"modality_config": {"message": {}}}}},
            {"uses_chat_template": True},
        ),
        (BERT, {"task": "score"}, {"task": "embed", "modes": ("mean",), "max_length": 512}),
        (BERT, {"files": {"tokenizer_config.json": {"model_max_length": 100}}}, {"max_length": 100}),
        (ROBERTA, {"files": {"tokenizer_config.json": {"model_max_length": 1e30}}}, {"max_length": 512}),
        (BERT, {"pooler_config": {"pooling_type": "CLS", "normalize": True}}, {"modes": ("cls",), "normalize": True}),
        (RERANKER | {"pad_token_id": 2}, {}, {"padding_token_id": None}),
        (RERANKER | {"pad_token_id": 2, "model_type": "llama"}, {}, {"padding_token_id": 2}),
        (RERANKER, {}, {"task": "score", "head": "classifier", "width": 1, "activation": "sigmoid"}),
        (RERANKER | {"sbert_ce_default_activation_function": "torch.nn.Identity"}, {}, {"activation": "identity"}),
        (RERANKER, {"pooler_config": {"use_activation": False}}, {"activation": "identity"}),
    ],
)
def test_files_and_flags(read, config, given, expected):
    pooling = read(config, **given)
    assert (pooling and {name: getattr(pooling, name) for name in expected}) == expected


@pytest.mark.parametrize(
    ("config", "given", "said"),
    [
        (BERT, {"runner": "generate"}, "cannot generate"),
        (BERT, {"convert": "classify"}, "can only embed"),
        (LLAMA, {"runner": "generate", "convert": "embed"}, "embed and generate; keep one"),
        (LLAMA, {"pooler_config": {"normalize": True}}, "add --runner pooling"),
        (LLAMA | {"is_causal": False}, {"modules": [MEAN]}, "is_causal"),
        (BERT, {"pooler_config": {"pooling_type": "ALL"}}, 'pooling_type to "ALL"'),
        (RERANKER, {"pooler_config": {"pooling_type": "MEAN"}}, "needs cls"),
        (BERT, {"modules": [MEAN, ("LayerNorm", {})]}, "the modules Pooling, LayerNorm"),
        (BERT, {"modules": [("Pooling", {"pooling_mode": "median"})]}, "pooling_mode 'median'"),
        (BERT, {"modules": [("Pooling", {"pooling_mode_cls_token": "false"})]}, "must be true or false"),
        (BERT, {"modules": [("Pooling", {})]}, "1/config.json is missing"),
        (BERT, {"modules": [MEAN, ("Dense", {"in_features": 9})]}, "the module before it gives 8"),
        (BERT, {"modules": [MEAN], "files": {WHOLE: {"model_type": "SparseEncoder"}}}, "no single dense vector"),
        (BERT, {"modules": [MEAN], "files": {OWN: {"query_length": 32}}}, "sets query_length"),
        (BERT, {"modules": [MEAN], "files": {OWN: {"config_kwargs": {"num_hidden_layers": 2}}}}, "sets config_kwargs"),
        (
            BERT,
            {"modules": [MEAN], "files": {OWN: {"modality_config": {"text": {"method_output_name": "logits"}}}}},
            "another output than last_hidden_state",
        ),
        (BERT, {"modules": [MEAN, ("Normalize", {"module_input_name": "token_embeddings"})]}, "module_input_name"),
        (OWN_CODE, {"modules": [MEAN]}, "has an auto_map"),
        (BERT, {"files": {"modules.json": [{"type": "custom.Module", "path": ""}]}}, "the model's own code"),
        (BERT, {"files": {"modules.json": [{"type": "sentence_transformers.A", "path": "../a"}]}}, "leaves the model"),
        (BERT, {"files": {"modules.json": {"a": 1}}}, "must be a list of modules"),
    ],
)
def test_what_would_give_other_vectors_is_refused(read, config, given, said):
    with pytest.raises(ConfigError, match=said):
        read(config, **given)
