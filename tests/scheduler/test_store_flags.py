import pytest

from phalanx.errors import ConfigError
from phalanx.host.flags import without_secrets
from phalanx.scheduler.config import Config

SECRET = "s" * 16


@pytest.mark.parametrize(
    "url",
    [
        "store:6379",
        "http://:hunter2@store",
        "redis://:hunter2@",
        "redis://:hunter2/@store:6379",
        "redis://:hunter2@store:99999",
        "redis://:hunter2@store/cache",
        "redis://store?password=hunter2",
        "redis://:hunter2@store?ssl_ca_certs=ca.pem",
        "rediss://:hunter2@store?ssl_cert_reqs=none",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigError, match="--kv-store") as caught:
        Config.of("model", kv_store=url, kv_store_secret=SECRET)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("secret", [None, "short"])
def test_a_store_needs_a_long_secret(secret):
    with pytest.raises(ConfigError, match="--kv-store-secret"):
        Config.of("model", kv_store="redis://store", kv_store_secret=secret)


def test_reports_have_neither_the_password_nor_the_secret():
    config = Config.of("model", kv_store="rediss://me:hunter2@[::1]:6380/2?ssl_ca_certs=ca.pem", kv_store_secret=SECRET)
    shown = repr([config, without_secrets(Config, config.flat())])
    assert config.store_keys and "hunter2" not in shown and SECRET not in shown


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"on_failure": "exit"}, "--on-failure exit"),
        ({"kv_mirror_memory_bytes": 0}, "--kv-mirror-memory-bytes 0"),
        ({"enable_prefix_caching": False}, "--no-enable-prefix-caching"),
    ],
)
def test_the_store_is_not_used_without_the_mirror_or_the_prefix_cache(settings, flag):
    config = Config.of("model", kv_store="redis://store", kv_store_secret=SECRET, **settings)
    assert (config.store_keys, config.store_obstacle) == (None, flag)
