"""What can go wrong with a KV store. Each fault lasts for a `with`, and takes the drill."""

import contextlib
import os
import signal

import psutil

_ENOUGH_PAGES = 100


@contextlib.contextmanager
def _kill(drill):
    drill.store.kill()
    yield
    drill.store.start()


@contextlib.contextmanager
def _drain(drill):
    os.kill(drill.store.pid, signal.SIGTERM)
    drill.wait(lambda: psutil.Process(drill.store.pid).status() == psutil.STATUS_ZOMBIE, "the store to stop")
    with _kill(drill):
        yield


@contextlib.contextmanager
def _freeze(drill):
    drill.store.freeze()
    yield
    drill.store.thaw()


@contextlib.contextmanager
def _fill(drill):
    client = drill.store.client
    before = client.config_get("maxmemory-policy") | client.config_get("maxmemory")
    client.config_resetstat()
    client.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
    drill.wait(lambda: "errorstat_OOM" in client.info("errorstats"), "the store to refuse a write")
    yield
    for name, value in before.items():
        client.config_set(name, value)


@contextlib.contextmanager
def _damage(drill):
    """Each page gets a flipped bit, is cut short, gets another page's valid values, or changes its type."""
    client, rng = drill.store.client, drill.rng
    drill.wait(lambda: client.dbsize() > _ENOUGH_PAGES, "pages in the store")
    names, pipeline = client.keys(), client.pipeline(transaction=False)
    for name in names:
        pipeline.hgetall(name)
    read = zip(names, pipeline.execute(raise_on_error=False), strict=True)
    pages = {name: page for name, page in read if isinstance(page, dict) and page}
    # The count of pages depends on timing, so they must not draw on the drill's own generator.
    rng, others = type(rng)(rng.random()), list(pages.values())
    for name, page in pages.items():
        field, value = rng.choice(list(page.items()))
        place = rng.randrange(len(value) or 1)
        flipped = bytes(byte ^ 1 for byte in value[place : place + 1])
        match rng.choices(["flip", "cut", "swap", "retype"], [4, 2, 4, 1])[0]:
            case "flip":
                pipeline.hset(name, field, value[:place] + flipped + value[place + 1 :])
            case "cut":
                pipeline.hset(name, field, value[:place])
            case "swap":
                pipeline.hset(name, mapping=rng.choice(others))
            case "retype":
                pipeline.set(name, value)
    pipeline.execute(raise_on_error=False)
    yield


STORE_FAULTS = {
    "kill-store": _kill,
    "freeze-store": _freeze,
    "drain-store": _drain,
    "fill-store": _fill,
    "damage-store": _damage,
}
