from phalanx.scheduler.engine.cache.blocks import BlockPool


def _cached(pool, *keys):
    blocks = [pool.allocate() for _ in keys]
    for block, key in zip(blocks, keys, strict=True):
        pool.publish(block, key)
    pool.release(blocks)
    return blocks


def test_blank_blocks_are_used_before_cached_ones():
    pool = BlockPool(3)
    (cached,) = _cached(pool, b"a")
    pool.release([pool.allocate()])
    assert cached not in (pool.allocate(), pool.allocate())
    assert pool.find(b"a") == cached


def test_eviction_takes_the_least_recently_used_and_tails_before_prefixes():
    pool = BlockPool(4)
    (reused,) = _cached(pool, b"reused")
    head, tail = _cached(pool, b"head", b"tail")
    (later,) = _cached(pool, b"later")
    pool.share(reused)
    pool.release([reused])
    assert [pool.allocate() for _ in range(4)] == [tail, head, later, reused]
    assert pool.find(b"head") is None


def test_a_shared_block_is_free_only_after_its_last_holder():
    pool = BlockPool(1)
    (block,) = _cached(pool, b"a")
    pool.share(block)
    pool.share(block)
    pool.release([block])
    assert pool.free == 0
    pool.release([block])
    assert pool.free == 1


def test_evicting_a_duplicate_leaves_the_first_copy_cached():
    pool = BlockPool(2)
    first, duplicate = _cached(pool, b"a", b"a")
    assert pool.allocate() == duplicate
    assert pool.find(b"a") == first
