from phalanx.scheduler.engine.cache.pages import Pages


def _all(pages):
    return sorted(iter(pages.take, None))


def test_barred_pages_stay_out_of_use_until_their_epoch_has_no_worker_even_after_a_reset():
    pages = Pages()
    pages.bar(1, {0, 2})
    pages.bar(2, {2, 3})
    pages.reset(5)
    assert _all(pages) == [1, 4]
    assert pages.keep_barred({2})
    assert _all(pages) == [0]
    assert pages.keep_barred(set())
    assert _all(pages) == [2, 3]


def test_a_straggler_is_harmless_if_it_had_no_step_and_otherwise_only_if_its_pages_are_known():
    pages = Pages()
    pages.bar(1, {0})
    pages.bar(3, {1})
    assert pages.keep_barred({2})
    assert pages.keep_barred({2})
    assert not pages.keep_barred({2, 3})
    assert pages.keep_barred({2})
