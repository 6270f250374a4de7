"""A workload for each hot op and shape that a model has. A new op with a menu needs one here."""

from collections.abc import Iterator

from phalanx.kernels.checks.judge import Judge
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.tuned import TunedOps
from phalanx.kernels.tuning import steps
from phalanx.kernels.tuning.attention import AttentionWorkload, IndexerWorkload, LatentWorkload
from phalanx.kernels.tuning.low_rank import LowRankWorkload
from phalanx.kernels.tuning.products import ExpertWorkload, HeadWorkload, LinearWorkload, RouterWorkload
from phalanx.kernels.tuning.scans import ScanWorkload, most_decodes
from phalanx.kernels.tuning.workload import StepLimits, Workload, ladder

_PRODUCT_TOKENS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048)
"""Each is a whole number of usual tiles, and stands for the sizes below it, which take as many tiles."""
_LOW_RANK_TOKENS = (16, 128, 512)
_DECODES = (1, 8, 32, 128)
_PREFILLS = (8, 32, 128, 512, 2048)
_CPU_TOKENS, _MOST_CPU_TOKENS = (1, 2, 6), 128
"""On a CPU, a product's time for each token hardly changes beyond that."""
_LEAST_LOGITS = 64
"""Prompts are scored this many rows at a time."""


def workloads(ops: TunedOps, subject: Subject, limits: StepLimits) -> list[Workload]:
    """Leaves out an op whose safe path is in use, since that path has no candidates."""
    judge, layers = Judge(ops), max(subject.specimens.counts.values(), default=1)
    wanted = set(ops.ops_with_menus) - ops.avoided
    found = [*_products(judge, subject, limits, layers)]
    if not wanted <= {"linear", "expert_linear"}:
        found += _mixers(judge, subject, limits, layers)
    return [workload for workload in found if workload.op in wanted]


def _products(judge: Judge, subject: Subject, limits: StepLimits, layers: int) -> Iterator[Workload]:
    def sizes(most: int) -> list[int]:
        if judge.ops.name == "cpu":
            return ladder(_CPU_TOKENS, min(most, _MOST_CPU_TOKENS))
        return ladder(_PRODUCT_TOKENS, most)

    specimens = subject.specimens
    vocabularies = {(table.weight.rows, table.weight.columns) for table in specimens.tables}
    for kind, specimen in specimens.matrices.items():
        count = specimens.counts[kind]
        is_head = count == 1 and (specimen.weight.rows, specimen.weight.columns) in vocabularies
        most = min(limits.tokens, max(limits.sequences, _LEAST_LOGITS)) if is_head else limits.tokens
        yield LinearWorkload(judge, sizes(most), count, specimen)
    for shape in sorted(subject.low_ranks):
        yield LowRankWorkload(judge, ladder(_LOW_RANK_TOKENS, limits.tokens), layers, shape)
    for count in sorted({router[0] for router in subject.biased_routers}):
        yield RouterWorkload(judge, sizes(limits.tokens), layers, count, subject.hidden_size)
    choices = dict([router[:2] for router in subject.routers] + [router[:2] for router in subject.biased_routers])
    for bank in specimens.experts.values():
        first, each = bank.experts.weights[0], choices.get(len(bank.experts.weights), 1)
        is_down = first.rows not in subject.up_widths or first.rows == subject.hidden_size != first.columns
        yield ExpertWorkload(judge, sizes(limits.tokens), layers, bank, each, not is_down)


def _mixers(judge: Judge, subject: Subject, limits: StepLimits, layers: int) -> Iterator[Workload]:
    most_sequences, prefills = min(limits.sequences, limits.tokens), ladder(_PREFILLS, limits.tokens)
    plans = (ladder(_DECODES, most_sequences), steps.decodes), (prefills, steps.prefill)
    for sizes, plan in plans:
        for heads in sorted(subject.heads):
            for window in sorted(subject.windows):
                yield AttentionWorkload(judge, sizes, layers, limits, plan, subject, heads, window)
        for shape in sorted(subject.latents):
            for top_k in {indexer.top_k for indexer in subject.indexers} if shape.is_sparse else {0}:
                yield LatentWorkload(judge, sizes, layers, limits, plan, shape, top_k)
        for indexer in sorted(subject.indexers):
            yield IndexerWorkload(judge, sizes, layers, limits, plan, indexer)
    sizes = ladder((1, *_PREFILLS), limits.tokens)
    for shape in sorted(subject.latents):
        yield HeadWorkload(judge, sizes, layers, (shape.heads, shape.latent_size, shape.plain_size), shape.rope_size)
        yield HeadWorkload(judge, sizes, layers, (shape.heads, shape.value_size, shape.latent_size), 0)
    for op, scans in (("delta_rule", subject.delta_rules), ("selective_scan", subject.scans)):
        for state_heads in {state_heads for _, state_heads in scans}:
            decodes = ladder(_DECODES, min(most_sequences, most_decodes(state_heads)))
            yield ScanWorkload(judge, decodes, layers, op, state_heads, subject.norm_eps, True)
            yield ScanWorkload(judge, prefills, layers, op, state_heads, subject.norm_eps, False)
