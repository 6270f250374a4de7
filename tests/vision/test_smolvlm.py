"""SmolVLM's published weights. A tile takes a core two seconds, so only `scripts/test -m large` runs these."""

import io
import json
import os
import signal

import pytest
from PIL import Image, ImageOps

from phalanx.bench.faults.streams import Streams
from phalanx.formats.hub import fetch
from tests.commands import shard_address
from tests.vision.expected import transformers_steps
from tests.vision.models import SMOLVLM
from tests.vision.pictures import asking, drawing, noise, saved

pytestmark = [pytest.mark.large, pytest.mark.timeout(3600)]
TOKENS = 20


def questions():
    exif = Image.Exif()
    exif[0x0112] = 6
    return [
        (saved(drawing(640, 480), "JPEG"), "What colour is the circle?"),
        (saved(drawing(900, 200, "black", text="PHALANX")), "What does it say?"),
        (saved(drawing(300, 1300, "blue", "rectangle"), "WEBP"), "Describe the picture."),
        (saved(drawing(800, 190, "navy", text="42 + 7").rotate(90, expand=True), "JPEG", exif=exif), "Read this."),
        (saved(drawing(1000, 240, "white", text="night", ground="black").convert("L")), "What word is this?"),
        (saved(drawing(500, 120, "green").quantize(4), "GIF"), "What shape is this?"),
        (saved(drawing(120, 500, "orange").convert("CMYK"), "JPEG"), "What do you see?"),
        (saved(noise(1200, 500)), "Is this a photograph?"),
        (saved(Image.new("RGB", (1, 1), "purple")), "Name the colour."),
        (saved(drawing(14_200, 3540, "red", text="STOP"), "JPEG"), "What is written here?"),
    ]


def test_greedy_tokens_are_transformers_at_any_shard_count_and_through_kills(deployment, tmp_path):
    names = "tokenizer.json", "tokenizer_config.json", "chat_template.json", "preprocessor_config.json"
    folder = [fetch(SMOLVLM, None, name) for name in (*names, "model.safetensors", "config.json")][-1].parent
    calls, expected = [], []
    for file, question in questions():
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        expected.append(transformers_steps(folder, [picture, question], TOKENS)[1])
        calls.append(
            (asking(file, question), {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0})
        )
    addresses, runs = [shard_address(deployment.shard()) for _ in range(3)], []
    # An encoding takes far longer than a step may stand still.
    flags = "--dtype", "float32", "--step-timeout", 3, "--crash-dir", tmp_path
    for count in (1, 3, 2):
        server = deployment.scheduler(SMOLVLM, addresses[:count], *flags, "--no-enable-prefix-caching")
        server.wait_serving()
        with Streams(server, calls) as streams:
            if count == 2:
                server.wait_status(lambda status: status["requests"]["running"], "the first encoding")
                os.kill(server.worker(1), signal.SIGKILL)
                server.wait_serving(epoch=2)
                server.wait_status(lambda status: status["generated_tokens"] > 3, "a stream")
                os.kill(server.worker(0), signal.SIGKILL)
            runs.append(streams.finish())
        assert [stream.token_ids for stream in runs[-1]] == expected
        assert server.status()["epoch"] == (3 if count == 2 else 1)
        server.popen.terminate()
        server.wait()
    assert len({str([stream.content for stream in run]) for run in runs}) == 1
    first, second = (
        json.loads(path.read_text())["steps_in_flight"][0]["batch"][0] for path in sorted(tmp_path.glob("crash-*"))
    )
    assert first["output_tokens"] == 0 < second["output_tokens"] < TOKENS
