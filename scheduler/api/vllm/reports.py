"""What VllmEngine says about the model, the server and its load."""

import json
import time
from datetime import UTC, datetime

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from phalanx import __version__
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.api.frontends import Frontends

_SHORTEST_WINDOW_S = 1
_INT32_MAX = 2**31 - 1


class Reports:
    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends
        self._started_at = self._window_start = time.monotonic()
        self._tokens_before_window = 0
        self._tokens_per_s = 0.0

    def model(self) -> pb.GetModelInfoResponse:
        frontend = self._frontends.choose()
        config, (model, placement, tokenizer) = frontend.config.model, frontend.served()
        defaults = {name: value for name, value in model.sampling_defaults.items() if name != "max_tokens"}
        return pb.GetModelInfoResponse(
            model_path=config.name,
            served_model_name=config.served_names[0],
            tokenizer_path=config.tokenizer or config.name,
            is_generation=not model.pooling,
            model_type=model.model_type,
            architectures=json.loads(model.config_json).get("architectures"),
            max_context_length=placement.max_model_len,
            max_req_input_len=placement.max_model_len - (not model.pooling),
            vocab_size=model.vocab_size,
            eos_token_ids=sorted(model.eos_token_ids),
            pad_token_id=tokenizer.pretrained.pad_token_id,
            bos_token_id=tokenizer.pretrained.bos_token_id,
            default_sampling_params_json=json.dumps(defaults) if defaults else "",
        )

    def server(self) -> pb.GetServerInfoResponse:
        load = self._frontends.workload(frontend := self._frontends.choose())
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=load.running + load.waiting,
            uptime_seconds=time.monotonic() - self._started_at,
            data_parallel_size=1,
            kv_cache_dtype=frontend.config.model.kv_cache_dtype,
            block_size=BLOCK_SIZE,
            model_dtype=f"torch.{frontend.served().placement.dtype}",
            max_num_seqs=load.max_seqs,
            constrained_decoding_start="first_token",
        )

    def loads(self) -> pb.GetLoadsResponse:
        load = self._frontends.workload(self._frontends.choose())
        report = pb.SchedulerLoad(
            num_running_reqs=load.running,
            num_waiting_reqs=load.waiting,
            num_total_reqs=load.running + load.waiting,
            max_running_requests=load.max_seqs,
            num_used_tokens=load.used_tokens,
            max_total_num_tokens=load.total_tokens,
            token_usage=load.cache_usage,
            utilization=load.cache_usage,
            gen_throughput=self._throughput(load.generated_tokens),
            cache_hit_rate=load.cache_hit_rate,
            num_waiting_uncached_tokens=min(_INT32_MAX, load.waiting_tokens),
        )
        now = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=now, version=__version__, dp_rank_count=1, loads=[report])

    def _throughput(self, tokens: int) -> float:
        """Between polls, but for those that come too close together to tell."""
        now = time.monotonic()
        if now - self._window_start >= _SHORTEST_WINDOW_S:
            self._tokens_per_s = (tokens - self._tokens_before_window) / (now - self._window_start)
            self._window_start, self._tokens_before_window = now, tokens
        return self._tokens_per_s
