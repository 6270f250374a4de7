"""The flags of vLLM that Phalanx ignores or refuses, by their keywords, for both `phalanx serve` and `LLM`."""

import argparse
import json
from typing import Any, NamedTuple

from phalanx.errors import ConfigError


class Rule(NamedTuple):
    values: int
    """How many values follow the flag: 0, 1, or 2 for any number."""
    harmless: tuple[Any, ...] | None = None
    """The values that ask for nothing we lack, or None if every value is harmless."""
    advice: str = ""

    def allows(self, value: Any) -> bool:
        return self.harmless is None or value is None or _plain(value) in (*self.harmless, {}, [], "", None)


def _plain(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _rules(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _lacks(advice: str, switches: str = "", valued: str = "", *harmless: Any) -> dict[str, Rule]:
    return _rules(Rule(0, (False,), advice), switches) | _rules(Rule(1, harmless, advice), valued)


_NO_PLUGINS = "Phalanx runs no plug-ins"
_NO_CLUSTER = "for several machines, run `phalanx shard` on each and `phalanx scheduler` on one"
_NO_REMOTE_GROUPS = "--data-parallel-size is for one machine; for several, put `phalanx gateway` in front of them"

RULES: dict[str, Rule] = {
    # What Phalanx does anyway, or what only tunes vLLM.
    **_rules(
        Rule(0),
        """grpc enable_reasoning enable_prompt_tokens_details enable_request_id_headers enable_server_load_tracking
        enable_fault_tolerance disable_log_stats disable_uvicorn_access_log disable_fastapi_docs enable_offline_docs
        enable_log_outputs enable_log_deltas log_error_stack aggregate_engine_logging enable_logging_iteration_details
        enable_mfu_metrics cudagraph_metrics kv_cache_metrics use_tqdm_on_load async_scheduling
        disable_custom_all_reduce disable_async_output_proc disable_frontend_multiprocessing disable_cascade_attn
        disable_sliding_window disable_hybrid_kv_cache_manager enable_expert_parallel enable_eplb enable_dbo
        enable_flashinfer_autotune calculate_kv_scales use_v2_block_manager worker_use_ray engine_use_ray
        multi_step_stream_outputs skip_mm_profiling disable_mm_preprocessor_cache disable_chunked_mm_input
        interleave_mm_strings fully_sharded_loras numa_bind scheduler_reserve_full_isl allow_deprecated_quantization
        enable_ssl_refresh enable_sleep_mode specialize_active_lora""",
    ),
    **_rules(
        Rule(1),
        """block_size swap_space preemption_mode max_log_len uvicorn_log_level logging_config
        log_config_file disable_access_log_for_endpoints collect_detailed_traces show_hidden_metrics_for_version
        compilation_config optimization_level performance_mode max_seq_len_to_capture max_context_len_to_capture
        max_cudagraph_capture_size distributed_executor_backend distributed_timeout_seconds data_parallel_backend
        scheduler_delay_factor num_lookahead_slots max_num_partial_prefills max_long_partial_prefills
        long_prefill_token_threshold stream_interval api_server_count tokenizer_pool_size renderer_num_workers
        guided_decoding_backend structured_outputs_config attention_backend attention_config kernel_config moe_backend
        linear_backend all2all_backend eplb_config prefix_caching_hash_algo max_parallel_loading_workers
        safetensors_load_strategy model_loader_extra_config config_format code_revision chat_template_content_format
        mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type media_io_kwargs
        mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode mamba_backend gdn_prefill_backend
        max_cpu_loras lora_dtype lora_extra_vocab_size kv_offloading_size kv_offloading_backend ssl_ciphers""",
    ),
    **_rules(Rule(2), "cuda_graph_sizes cudagraph_capture_sizes ignore_patterns"),
    # What Phalanx lacks, unless the value is one of those given.
    **_lacks("the only adapters are LoRA's; use --enable-lora", "enable_prompt_adapter"),
    **_lacks("name the adapter as each request's model", "", "default_mm_loras"),
    **_lacks("adapters apply to the language model alone; leave it out", "enable_tower_connector_lora"),
    **_lacks("use --tensor-parallel-size, which may span machines", "", "pipeline_parallel_size", 1),
    **_lacks("use --tensor-parallel-size", "", "decode_context_parallel_size prefill_context_parallel_size", 1),
    **_lacks(_NO_REMOTE_GROUPS, "", "data_parallel_size_local", 1),
    **_lacks(_NO_REMOTE_GROUPS, "data_parallel_hybrid_lb data_parallel_external_lb"),
    **_lacks(_NO_REMOTE_GROUPS, "", "data_parallel_address data_parallel_rpc_port"),
    **_lacks(_NO_CLUSTER, "headless", "master_addr master_port"),
    **_lacks(_NO_CLUSTER, "", "nnodes", 1),
    **_lacks(_NO_CLUSTER, "", "node_rank data_parallel_rank data_parallel_start_rank", 0),
    **_lacks("weights stay on their device; add shards, or use --quantization int8", "", "cpu_offload_gb", 0),
    "tokenizer_mode": Rule(
        1,
        ("auto", "hf", "slow", "mistral", "deepseek_v32"),
        "the tokenizer is chosen from the model's files; leave it out",
    ),
    **_lacks("the tokenizer is always loaded; leave it out, and send token ids", "skip_tokenizer_init tokens_only"),
    **_lacks('use --speculative-config, with the key "model"', "", "speculative_model spec_model"),
    **_lacks("use --speculative-config", "", "num_speculative_tokens ngram_prompt_lookup_max spec_method spec_tokens"),
    **_lacks("prefill and decode run in one group", "", "kv_transfer_config kv_events_config ec_transfer_config"),
    **_lacks(f"{_NO_PLUGINS}; choose a --tool-call-parser that it has", "", "tool_parser_plugin"),
    **_lacks(f"{_NO_PLUGINS}; choose a --reasoning-parser that it has", "", "reasoning_parser_plugin"),
    **_lacks(_NO_PLUGINS, "", "middleware logits_processors worker_cls worker_extension_cls scheduler_cls", "auto"),
    **_lacks("the server runs no tools; have the client run them", "", "tool_server"),
    **_lacks("a prompt is text, tokens and pictures; leave it out", "enable_prompt_embeds enable_mm_embeds"),
    **_lacks("a request cannot bring a template; use --chat-template", "trust_request_chat_template"),
    **_lacks("set the field of that name in each request", "return_tokens_as_token_ids"),
    **_lacks("set stream_options.include_usage in each request", "enable_force_include_usage"),
    **_lacks("leave the tools out of such requests", "exclude_tools_when_tool_choice_none"),
    **_lacks("read the tokenizer's own files", "enable_tokenizer_info_endpoint"),
    **_lacks("--ssl-ca-certs always requires a client certificate", "", "ssl_cert_reqs", 0, 2),
    **_lacks("log-probabilities are always the model's own", "", "logprobs_mode", "raw_logprobs"),
    **_lacks("replies have the role assistant", "", "response_role", "assistant"),
    **_lacks("have the proxy strip that prefix", "", "root_path", "/"),
    **_lacks("use --host and --port", "", "uds"),
    **_lacks("set CUDA_VISIBLE_DEVICES", "", "device_ids"),
    **_lacks("put that config.json in the model's folder, or use --hf-overrides", "", "hf_config_path"),
    **_lacks("use --hf-overrides", "", "rope_theta"),
    **_lacks("it configures a plug-in of vLLM's; leave it out", "", "additional_config profiler_config"),
}

OTHER_NAMES = {
    "shutdown_timeout": "drain_timeout",
    "sse_keep_alive_interval": "sse_keep_alive",
    "max_num_queued_reqs": "max_queued_requests",
    "kv_cache_memory": "kv_cache_memory_bytes",
    "device_memory_utilization": "gpu_memory_utilization",
    "override_pooler_config": "pooler_config",
}
"""vLLM's flags that Phalanx has under another name."""

_LOADERS = ("hf", "mistral", "fastsafetensors", "runai_streamer", "instanttensor", "npcache")
HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "load_format": _LOADERS,
    "enable_chunked_prefill": (False,),
    "enable_auto_tool_choice": (False,),
    "disable_log_requests": (False,),
    "kv_cache_dtype": ("bfloat16", "float16"),
    "quantization": ("None", "none", "moe_wna16", "auto_awq", "auto_gptq"),
}
"""Values of our own flags that only choose among vLLM's ways of doing the same."""


def check_cache_scales(calculates: bool, kv_cache_dtype: str) -> None:
    """--calculate-kv-scales has no effect on a 16-bit cache, in vLLM too."""
    if calculates and kv_cache_dtype.startswith("fp8"):
        raise ConfigError(
            "--calculate-kv-scales is not supported with an FP8 cache, because a scale taken from one batch would "
            "change other requests' tokens; leave it out to use the checkpoint's scales."
        )


def add_hidden_flags(parser: argparse.ArgumentParser, default: Any = None) -> None:
    """Adds a flag for each of `RULES`, which --help does not show."""
    for name, rule in RULES.items():
        options: Any = [{"action": argparse.BooleanOptionalAction}, {"nargs": "?"}, {"nargs": "*"}][rule.values]
        parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, default=default, **options)
