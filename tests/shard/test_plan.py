import itertools

import pytest

from phalanx.shard.plan import split, split_heads


def test_splits_cover_everything_once_and_leave_no_rank_empty():
    for count, parts in itertools.product([9, 50, 200, 1536, 49152, 128257], range(1, 10)):
        ranges = split(count, parts, 16)
        assert list(itertools.chain(*ranges)) == list(range(count))
        assert 0 < min(map(len, ranges)) > max(map(len, ranges)) - 32


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (15, 5), (32, 32), (64, 8), (28, 4), (2, 1)])
def test_every_head_counts_once_and_meets_its_own_kv_head(query_heads, kv_heads):
    for size in range(1, 17):
        plan = split_heads(query_heads, kv_heads, size)
        assert len(plan) == size
        assert [head for heads in plan if not heads.muted for head in heads.query] == list(range(query_heads))
        for heads in plan:
            group, rest = divmod(len(heads.query), len(heads.kv))
            assert not rest
            for local, head in enumerate(heads.query):
                assert heads.kv[local // group] == head // (query_heads // kv_heads)


def test_nine_heads_on_two_shards_are_six_and_three():
    assert [len(heads.query) for heads in split_heads(9, 3, 2)] == [6, 3]
