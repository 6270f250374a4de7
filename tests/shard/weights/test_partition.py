import itertools

import pytest

from phalanx.shard.weights.partition import Heads, balance_heads, split, split_heads


def test_splits_cover_everything_once_and_leave_no_rank_empty():
    for count, parts in itertools.product([9, 50, 200, 1536, 49152, 128257], range(1, 10)):
        ranges = split(count, parts, 16)
        assert list(itertools.chain(*ranges)) == list(range(count))
        assert 0 < min(map(len, ranges)) > max(map(len, ranges)) - 32


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (15, 5), (32, 32), (64, 8), (28, 4), (2, 1)])
@pytest.mark.parametrize("balanced", [False, True])
def test_every_head_counts_once_and_meets_its_own_kv_head(query_heads, kv_heads, balanced):
    for size in range(1, 17):
        ranks = (balance_heads if balanced else split_heads)(query_heads, kv_heads, size)
        assert len(ranks) == size
        assert all(ranks)
        plan = list(itertools.chain(*ranks)) if balanced else ranks
        assert [head for heads in plan if not heads.muted for head in heads.query] == list(range(query_heads))
        for heads in plan:
            group, rest = divmod(len(heads.query), len(heads.kv))
            assert not rest
            for local, head in enumerate(heads.query):
                assert heads.kv[local // group] == head // (query_heads // kv_heads)


def test_nine_heads_on_two_shards_are_six_and_three():
    assert [len(heads.query) for heads in split_heads(9, 3, 2)] == [6, 3]


def test_balanced_they_are_five_and_four_and_share_the_middle_kv_head():
    assert balance_heads(9, 3, 2) == [
        [Heads(range(3), range(1)), Heads(range(3, 5), range(1, 2))],
        [Heads(range(5, 6), range(1, 2)), Heads(range(6, 9), range(2, 3))],
    ]
    assert [[len(run.query) for run in runs] for runs in balance_heads(15, 5, 2)] == [[6, 2], [1, 6]]


def test_groups_are_cut_only_to_lighten_the_busiest_rank_and_at_no_cost_in_blocks():
    for group, kv_heads, size in itertools.product(range(1, 9), range(1, 13), range(1, 10)):
        whole, plan = split_heads(group * kv_heads, kv_heads, size), balance_heads(group * kv_heads, kv_heads, size)
        if plan != [[heads] for heads in whole]:
            assert kv_heads % size
            for runs in plan:
                assert sum(len(run.query) for run in runs) < max(len(heads.query) for heads in whole)
                assert sum(len(run.kv) for run in runs) <= max(len(heads.kv) for heads in whole)
