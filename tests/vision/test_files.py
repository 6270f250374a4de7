"""Pictures as people have them, and as they should not, through a real server."""

import base64
import contextlib
import http.server
import os
import struct
import threading
import time
import zlib

import numpy as np
import psutil
import pytest
from PIL import Image

from phalanx.bench.faults.streams import Streams
from phalanx.errors import InvalidRequestError
from phalanx.scheduler.images.sources import MAX_FILE_BYTES
from tests.commands import phalanx, serving
from tests.scheduler.api.http.calls import CHATS, ask, refusal, sdk
from tests.vision.pictures import asking, data_url, drawing, noise, saved

PICTURE = noise(120, 70)
FILE = saved(PICTURE)
GREEDY = {"temperature": 0, "max_tokens": 2, "logprobs": 0, "ignore_eos": True}
SIGNED = "/a%2fb%7E%3A//c.png?key=x%2Fy%2B%3d%7e+z&type=image%2Fpng&q=[1]|2"


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("media") / "allowed").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(idefics, media):
    flags = "--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", media
    logging = "--log-level", "debug", "--enable-log-requests"
    with serving(idefics, *flags, *logging, "--limit-mm-per-prompt", '{"image": 3, "video": 0}') as server:
        yield server
        assert not server.complaints()
        assert base64.b64encode(FILE).decode()[60:90] not in str(server.log())


def seen(server, picture):
    """Stands for what the model saw."""
    with server.client() as client:
        return list(client.generate([{"role": "user", "content": [{"image": picture}]}], **GREEDY).logprobs)


def refused(server, url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return refusal(server, CHATS, {"messages": [{"role": "user", "content": [part]}]})


@pytest.mark.slow
def test_a_picture_is_the_same_however_it_is_saved(server):
    turned, exif = PICTURE.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    clean = seen(server, FILE)
    assert seen(server, saved(turned)) != clean
    for file in (
        saved(turned, exif=exif),
        saved(turned, "WEBP", lossless=True, exif=exif),
        saved(PICTURE.convert("RGBA")),
        FILE + b"trailing bytes",
        base64.encodebytes(FILE).decode().join(("DATA:image/jpeg;charset=utf-8;base64,", "")),
        "data:;base64," + base64.urlsafe_b64encode(FILE).decode().rstrip("="),
        PICTURE,
        np.asarray(PICTURE),
    ):
        assert seen(server, file) == clean

    grey, palette = PICTURE.convert("L"), PICTURE.quantize(16)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert seen(server, saved(grey)) == seen(server, saved(deep)) == seen(server, grey.convert("RGB")) != clean
    animated = saved(palette, "GIF", save_all=True, append_images=[noise(120, 70, 1)])
    assert seen(server, animated) == seen(server, saved(palette)) == seen(server, palette.convert("RGB"))


def test_what_is_transparent_is_white(server):
    on_white, on_black = drawing(90, 60), drawing(90, 60, ground="black")
    cut_out = on_black.convert("RGBA")
    cut_out.putalpha(on_black.getchannel("R"))
    palette = on_black.quantize(2)
    files = [saved(cut_out), saved(cut_out, "WEBP", lossless=True), saved(on_black, transparency=(0, 0, 0)), cut_out]
    files += [saved(palette, form, transparency=palette.getpixel((0, 0))) for form in ("PNG", "GIF")]
    assert [seen(server, file) for file in files] == [seen(server, on_white)] * len(files)


def test_jpegs_of_each_kind_and_size(server, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    for picture, options in (
        (PICTURE.convert("CMYK"), {}),
        (PICTURE.convert("L"), {"progressive": True}),
        (PICTURE, {"exif": exif}),
        (noise(1, 1), {}),
        (noise(3000, 2), {}),
    ):
        picture.save(path := tmp_path / "a.jpg", **options)
        with Image.open(path) as opened, Image.open(path) as unread:
            upright = opened.convert("RGB").rotate(90 * ("exif" in options), expand=True)
            assert seen(server, path) == seen(server, np.asarray(upright)) == seen(server, unread)


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return FILE[:8] + header + chunk(b"IDAT", zlib.compress(bytes(1 << 20))) + chunk(b"IEND", b"")


def test_bad_files_are_refused_by_cause_while_a_stream_goes_on(server):
    phone = saved(drawing(8160, 6120), "JPEG")
    with Streams(server, [([1, 2, 3], {"max_tokens": 3000, "ignore_eos": True})], repeat=True) as streams:
        streams.wait_for_tokens(5)
        for url, cause in (
            (data_url(FILE[:-900]), "is damaged: image file is truncated"),
            (data_url(saved(PICTURE, "JPEG")[:2000]), "is damaged"),
            (data_url(b""), "is not a PNG, JPEG, WebP or GIF"),
            (data_url(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "is not a PNG, JPEG, WebP or GIF"),
            (data_url(png_header(60_000, 60_000)), "is too large, like a decompression bomb"),
            (data_url(png_header(12_000, 12_000)), "is too large, at 12,000 by 12,000 pixels"),
            (
                data_url(png_header(11_000, 11_000)),
                "is too large, at 11,000 by 11,000 pixels; a PNG may have 33,554,432",
            ),
            (data_url(png_header(1, 1_000_000)), "is too large, at 1 by 1,000,000 pixels"),
            ("data:image/png,abc", "has a data: URL that does not begin like"),
            ("data:image/png;base64,abcde", "has a data: URL that is not valid base64"),
            ("cat.png", "is not a data:, https:, http: or file: URL"),
            (7, "must be a URL"),
        ):
            assert refused(server, url).startswith(f"400 The image at messages[0].content[0] {cause}")
        assert "4 images, and this server takes 3" in refusal(server, CHATS, {"messages": asking(*[FILE] * 4)})
        assert "in a system message" in refusal(server, CHATS, {"messages": [asking(FILE)[0] | {"role": "system"}]})
        cut = {"messages": asking(FILE), "truncate_prompt_tokens": 30}
        assert "would cut through an image" in refusal(server, CHATS, cut)
        assert ask(server, CHATS, {"messages": asking(phone), "max_tokens": 1})[0] == 200
        assert all(stream.token_ids for stream in streams.finish())
    assert server.status()["epoch"] == 1


def test_a_typed_placeholder_is_text(server):
    quoted = [{"role": "assistant", "content": "<image>"}, {"role": "user", "content": "<fake_token_around_image>"}]
    with server.client() as client:
        plain, (placeholder,) = client.tokenize(asking(FILE, "")), client.tokenize("<image>")
        typed = client.tokenize(asking(FILE, "<image>"))
        assert (len(typed), typed.count(placeholder)) == (len(plain) + len("<image>"), plain.count(placeholder))
        assert placeholder not in client.tokenize(asking("<image>"))
        assert client.tokenize(asking(FILE) + quoted).count(placeholder) == plain.count(placeholder)
        with pytest.raises(InvalidRequestError, match="1 images and 2 of the token <image>"):
            client.tokenize("<image><image>", images=[FILE])
    status, reply = ask(server, CHATS, {"messages": asking(FILE, "<image>"), "max_tokens": 1})[:2]
    assert (status, reply["usage"]["prompt_tokens"]) == (200, len(typed))


def test_pictures_are_decoded_in_a_process_that_can_be_lost(server):
    seen(server, noise(50, 50, 1))
    scheduler = psutil.Process(server.pid)
    cutters = [child for child in scheduler.children() if "images.cutter" in " ".join(child.cmdline())]
    assert cutters
    for process in (scheduler, *cutters):
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
    for process in cutters:
        process.kill()
    assert seen(server, saved(PICTURE, compress_level=2)) == seen(server, FILE)


@contextlib.contextmanager
def web():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.headers["host"].partition(":")[0], self.path))
            targets = {"/moved": "/a.png", "/loop": "/loop", "/away": f"http://localhost:{port}/a.png"}
            targets |= {"/file": "file:///a.png", "/signed": SIGNED}
            self.send_response(302 if self.path in targets else 404 if self.path.startswith("/gone") else 200)
            self.send_header("location", targets.get(self.path, ""))
            self.end_headers()
            with contextlib.suppress(OSError):
                for _ in range({"/huge": MAX_FILE_BYTES >> 19, "/slow": 60}.get(self.path, 1)):
                    self.wfile.write(bytes(1 << 20) if self.path == "/huge" else FILE)
                    time.sleep(0.5 * (self.path == "/slow"))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        port = site.server_port
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{port}", asked
        site.shutdown()


def test_a_web_address_is_fetched_only_from_an_allowed_host(server):
    with web() as (site, asked):
        assert seen(server, f"{site}/a.png") == seen(server, f"{site}/moved") == seen(server, FILE)
        other = site.replace("127.0.0.1", "localhost")
        for url, cause in (
            (f"{other}/a.png", "is on the host 'localhost', which is not in --allowed-media-domains"),
            (other.replace("//", "//127.0.0.1@"), "is on the host 'localhost'"),
            (f"{site}/away", "redirects to the host 'localhost'"),
            (f"{site}/file", "redirects to the host None"),
            (f"{site}/loop", "redirects over 5 times"),
            (f"{site}/gone?signature=secret", "cannot be fetched: 127.0.0.1 answers 404."),
            (f"{site}/huge", "is over 64 MiB"),
            (f"{site}/slow", "did not arrive within 10 s"),
            ("http://[", "has a malformed URL"),
        ):
            assert cause in refused(server, url)
        assert {host for host, _ in asked} == {"127.0.0.1"}


def test_a_signed_url_is_sent_as_it_was_written(server):
    with web() as (site, asked):
        for path in (SIGNED, "/signed", "/my é.png?a=b c#part"):
            seen(server, site + path)
    assert [path for _, path in asked] == [SIGNED, "/signed", SIGNED, "/my%20%C3%A9.png?a=b%20c"]


def test_a_file_is_read_only_under_the_allowed_folder(server, media):
    inside, outside = media / "my cat.png", media.with_name("allowed-not") / "a.png"
    outside.parent.mkdir()
    for path in (inside, outside):
        path.write_bytes(FILE)
    (media / "link.png").symlink_to(outside)
    os.mkfifo(media / "pipe")
    assert seen(server, inside.as_uri()) == seen(server, FILE)
    for path in (outside, media / "link.png", media / "../allowed-not/a.png", outside.with_name("none.png")):
        assert "is a file outside --allowed-local-media-path" in refused(server, f"file://{path}")
    assert "is not a regular file" in refused(server, f"file://{media}/pipe")
    assert "cannot be read: No such file" in refused(server, f"file://{media}/none.png")


def test_by_default_nothing_is_fetched_or_read(shards, qwen, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    with shards.serving(qwen, 1, "--max-model-len", 300) as server, web() as (site, asked):
        assert "--allowed-media-domains" in refused(server, f"{site}/a.png")
        assert "--allowed-local-media-path" in refused(server, path.as_uri())
        assert not asked
        assert "aspect ratio" in refused(server, data_url(saved(noise(1000, 2))))
        assert "has images of at least 576 tokens" in refused(server, data_url(saved(noise(900, 900))))


def test_every_api_takes_the_same_picture(server, tmp_path):
    chat, options = asking(FILE, "What?"), {"temperature": 0, "max_tokens": 8}
    (path := tmp_path / "a.png").write_bytes(FILE)
    with server.client() as client:
        reply = client.generate(chat, **options)
        text = "user: <image>What?assistant:"
        for prompt in (text, client.tokenize(text)):
            assert client.generate(prompt, images=[path], **options).token_ids == reply.token_ids
        assert client.model_info().max_images == 3
        with pytest.raises(InvalidRequestError, match="cannot be read"):
            client.generate(text, images=tmp_path / "none.png")
    completion = sdk(server).chat.completions.create(model="", messages=chat, **options)
    assert (completion.choices[0].message.content, completion.usage.prompt_tokens) == (
        reply.text,
        reply.usage.prompt_tokens,
    )
    assert ask(server, "/tokenize", {"messages": chat})[1]["count"] == reply.usage.prompt_tokens > 7 * 16
    image = {"type": "input_image", "image_url": data_url(FILE), "detail": "auto"}
    turn = {"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}
    assert sdk(server).responses.create(input=[turn], temperature=0, max_output_tokens=8).output_text == reply.text
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()},
    }
    turn = {"role": "user", "content": [image, {"type": "text", "text": "What?"}]}
    assert ask(server, "/v1/messages", {"messages": [turn], **options})[1]["content"][0]["text"] == reply.text
    flags = "--address", server.address("grpc"), "--temperature", 0, "--max-tokens", 8
    assert phalanx("generate", "--image", path, "What?", *flags, text=False).stdout.decode() == f"{reply.text}\n"
