"""The status page, in a real browser against real servers."""

import os
import re
import shutil
import signal
import socket
from dataclasses import asdict

import pytest
from playwright.sync_api import expect

from phalanx.bench.deployment import Deployment, reserve_port
from phalanx.bench.faults.streams import Streams, varied_calls
from phalanx.gateway.telemetry.status import describe
from phalanx.protos import shard_pb2
from phalanx.scheduler.api.http.page.document import page_response
from phalanx.scheduler.engine.store.counts import StoreCounts
from phalanx.scheduler.group.choices import ChoiceTables
from phalanx.scheduler.telemetry import tuning
from tests.commands import http_code, serving
from tests.phalanx.gateway.telemetry.scene import after_a_loss
from tests.scheduler.api.http.page.browser import CHROMIUM, chromium
from tests.scheduler.api.http.page.proxy import balancing

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=90_000)

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)>"
_QUICK_POLLS = "{ const wait = setTimeout; window.setTimeout = (f, ms) => wait(f, ms === 1000 ? 250 : ms); }"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with serving(shutil.copytree(tiny, tmp_path_factory.mktemp("page") / MARKUP), "-tp", 2, "--api-key", KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A test takes from `errors` those that it expects."""
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.add_init_script(_QUICK_POLLS)
        page.errors, urls = [], set()
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: urls.add(request.url))
        yield page
        assert page.errors == []
        assert urls == {page.url, f"{page.url.rstrip('/')}/status"}


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_the_page_holds_no_data_until_it_has_the_key(server, page):
    reply = page.goto(f"http://{server.address('http')}/")
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert "unsafe" not in reply.headers["content-security-policy"]
    assert server.status()["run_id"] not in reply.text() and "onerror" not in reply.text()
    assert http_code(server, "/status") == 401
    for key, refusal in [("ключ", "cannot carry"), ("wrong", "refused that key")]:
        enter(page, key)
        expect(page.locator("#refusal")).to_contain_text(refusal)
        expect(page.locator("main")).to_be_hidden()
    enter(page, KEY)
    expect(page.locator("#state")).to_have_text("Serving")
    assert "401" in page.errors.pop()
    expect(page.locator("#model")).to_contain_text(MARKUP)
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320


def test_a_killed_shard_shows_as_a_recovery_and_stays_in_the_timeline(server, page):
    page.goto(f"http://{server.address('http')}/")
    enter(page, KEY)
    with Streams(server, varied_calls(1, max_tokens=100), repeat=True):
        expect(page.locator("#rate")).to_have_text(re.compile("^[1-9]"))
        expect(page.locator("#line")).to_have_attribute("d", re.compile(r"L[\d.]+ \d\d?\."))
        os.kill(server.worker(1), signal.SIGKILL)
        expect(page.locator("#state")).to_have_text("Recovering")
        expect(page.locator("#shards")).to_contain_text("Starting")
        with Streams(server, varied_calls(1, max_tokens=1)):
            expect(page.locator("#waiting")).to_have_text(re.compile("[12] waiting"))
    expect(page.locator("#state")).to_have_text("Serving")

    status = server.wait_status(lambda status: status["timeline"][-1]["event"] == "resumed", "the streams to resume")
    page.reload()
    _, fault, recovery, resumed = status["timeline"]
    assert (fault["epoch"], recovery["epoch"]) == (1, 2)
    titles = [re.compile(rf"{words} [\d.]+ s") for words in ("Streams paused for", "Recovered in")]
    titles += ["Fault at rank 1: exited", re.compile("Started in")]
    expect(page.locator("#timeline strong")).to_have_text(titles)
    assert float(page.locator("#timeline strong").nth(1).inner_text().split()[2]) == pytest.approx(
        recovery["after_s"], abs=0.06
    )
    tokens = f"{resumed['kept_tokens']:,} tokens kept, 0 recomputed"
    expect(page.locator("#timeline li").first).to_contain_text(re.compile(f"{tokens} · detect .* first step [\\d.]+ s"))
    expect(page.locator("#timeline li").nth(2)).to_contain_text("SIGKILL")
    expect(page.locator("#shards li").nth(1)).to_contain_text(f"pid {status['shards'][1]['pid']}")
    expect(page.locator("#epoch")).to_have_text("2")


def test_silent_faults_held_weights_and_tuned_kernels_are_shown(server, page):
    """The real status, with what this server cannot readily be made to say."""
    status = server.wait_status(lambda status: status["checks"]["canaries_passed"], "a canary")
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.goto(f"http://{server.address('http')}/")
    enter(page, KEY)
    expect(page.locator("#checks")).to_have_text(re.compile(r"Checks run every 20.0 s; the last canary passed .* ago"))
    assert "kernels timed" not in page.locator("#about").inner_text()
    expect(page.locator("#store")).to_be_hidden()

    status["kv_store"] = asdict(StoreCounts(fetched_tokens=8000, rejected_values=2))
    choice = shard_pb2.Choice(ranges=[shard_pb2.ChosenRange(largest=8, candidate="linear/small")])
    cards = [(shard_pb2.Card(name="H100"), {"linear 64": choice, "linear 128": choice})]
    status["tuning"] = tuning.describe(ChoiceTables(True, 1, cards, {}, {}))
    status["shards"][0] |= {"state": "ready", "weights": "held"}
    status["shards"][1] |= {"state": "ready", "slow": True, "weights": "files", "unheld_reason": MARKUP}
    entry = {"time": status["time"], "epoch": 1, "rank": 1}
    status["timeline"] = [
        entry | {"event": "passed_over", "path": "linear/large", "detail": "it is wrong"},
        entry | {"event": "fault", "cause": "damaged_weights", "detail": ""},
        entry | {"event": "slow", "ratio": 6.04},
        entry | {"event": "mirror_damaged", "pages": 2},
    ]
    expect(page.locator("#about")).to_contain_text("kernels timed for 2 shapes")
    expect(page.locator("#store")).to_contain_text(re.compile("Unreachable.*8,000 tokens fetched.*rejected values: 2"))
    expect(page.locator("#shards .badge").nth(1)).to_have_text("Slow")
    expect(page.locator("#shards li").nth(0)).to_contain_text(re.compile("Ready.*weights from held memory"))
    expect(page.locator("#shards li").nth(1)).to_contain_text(f"weights from the files · not held: {MARKUP}")
    titles = ["Rank 1 is slow", "Fault at rank 1: damaged weights", "The kernel linear/large is passed over"]
    expect(page.locator("#timeline strong")).to_have_text(["Rank 1 found damage in the KV mirror", *titles])
    page.unroute_all(behavior="ignoreErrors")
    page.close()


def test_runs_behind_one_address_are_kept_apart(server, page, tiny):
    with server.client() as client:
        client.generate("Hi", max_tokens=50, ignore_eos=True)
    with Deployment() as deployment, socket.create_server(("127.0.0.1", 0)) as silent, balancing(server) as proxy:
        other = deployment.scheduler(tiny, [f"127.0.0.1:{silent.getsockname()[1]}"])
        other_id = other.wait_status(bool, "a status")["run_id"]
        page.goto(proxy.url)
        enter(page, KEY)
        expect(page.locator("#state")).to_have_text("Serving")

        proxy.replicas = [server, other]
        expect(page.locator("#runs option")).to_have_count(2)
        for _ in range(6):
            page.wait_for_event("requestfinished")
            assert page.locator("#state").inner_text() == "Serving"
        # Both are idle, so any throughput would be the difference between their counters.
        assert set(re.findall(r" (-?[\d.]+)", page.locator("#line").get_attribute("d"))) == {"100.0"}

        proxy.replicas = []
        expect(page.locator("#state")).to_have_text("Unreachable")
        expect(page.locator("#notice")).to_contain_text("HTTP 503")
        proxy.replicas = [other]
        expect(page.locator("#state")).to_have_text("Starting")
        expect(page.locator("#about")).to_contain_text(other_id)
        expect(page.locator("#generated")).to_have_text("0 since launch")
        expect(page.locator("#notice")).to_be_hidden()

        page.locator("#runs").select_option(server.status()["run_id"])
        expect(page.locator("#notice")).to_contain_text("no longer answers")
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    page.close()
    page.errors[:] = [error for error in page.errors if not error.startswith("Failed to load resource")]


def test_a_smaller_group_says_which_rank_is_missing_and_what_to_do(page, tiny):
    with Deployment() as deployment:
        addresses = [f"127.0.0.1:{reserve_port()}" for _ in range(2)]
        shards = [deployment.shard(address) for address in addresses]
        server = deployment.scheduler(tiny, addresses, "--min-shards", 1)
        server.wait_serving()
        page.goto(f"http://{server.address('http')}/")
        shards[1].popen.kill()
        expect(page.locator("#state")).to_have_text("Degraded")
        expect(page.locator("#size")).to_have_text("1 of 2")
        expect(page.locator("#shards .missing")).to_contain_text(
            re.compile(f"Rank 1.*Start the shard at {addresses[1]}")
        )
        page.set_viewport_size({"width": 320, "height": 640})
        assert page.evaluate("() => document.documentElement.scrollWidth") == 320
        page.close()


def test_a_gateways_page_shows_its_replicas_and_their_moves(page):
    """The real page and status, of a made-up fleet."""
    document = page_response(needs_key=False, role="gateway")
    status = describe("serving", "run", *after_a_loss(MARKUP, MARKUP), 0)
    page.route("**/", lambda route: route.fulfill(body=document.body, headers=dict(document.headers)))
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.goto(f"http://127.0.0.1:{reserve_port()}/")
    expect(page.locator("#ready")).to_have_text("1 of 2")
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("#moves")).to_have_text("600")
    expect(page.locator("#replicas .badge")).to_have_text(["Down", "Ready"])
    expect(page.locator("#replicas p")).to_have_text([MARKUP, re.compile("^598 streams .* KV 25.0% .* 1 fault$")])
    titles = ["1 request refused for crashing replicas", "3 requests resumed", "600 streams left a:1", "a:1 is lost"]
    expect(page.locator("#timeline strong")).to_have_text([*titles, "b:1 is ready", "Serving", "a:1 is ready"])
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320
    page.unroute_all(behavior="ignoreErrors")
    page.close()
