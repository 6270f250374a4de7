"""`LLM` with vLLM's ways to give a picture."""

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel
from PIL import Image

from phalanx import LLM, SamplingParams
from tests.vision.pictures import asking, noise, saved
from tests.vision.test_families import AI2

GREEDY = SamplingParams(temperature=0, max_tokens=5)


def test_generate_and_chat(qwen):
    picture, markup = noise(200, 100), "<|vision_start|><|image_pad|><|vision_end|>"
    text = f"user: {markup}What?assistant:"
    settings = {"limit_mm_per_prompt": {"image": 2}, "mm_processor_kwargs": {"max_pixels": 28 * 28 * 50}}
    with LLM(qwen, device="cpu", **settings) as llm:
        token_ids = llm.get_tokenizer().encode(text)
        prompts = [
            {"prompt": text, "multi_modal_data": {"image": picture}},
            {"prompt": text, "multi_modal_data": {"image": [saved(picture)]}},
            {"prompt_token_ids": token_ids, "multi_modal_data": {"image": np.asarray(picture)}},
        ]
        chats = [asking(picture, "What?"), [{"role": "user", "content": [{"image_pil": picture}, "What?"]}]]
        template = "user: {{ messages[0].content.replace('\\n', '') + 'assistant:' }}"
        results = (
            llm.generate(prompts, GREEDY) + llm.chat(chats, GREEDY) + llm.chat(chats, GREEDY, chat_template=template)
        )
        assert len({(*result.prompt_token_ids, *result.outputs[0].token_ids) for result in results}) == 1
        assert len(results[0].prompt_token_ids) == len(token_ids) + 4 * 7 - 1
        # As a PNG, this is larger than a public server's messages.
        grain = Image.frombytes("RGB", (4000, 3000), np.random.RandomState(0).bytes(36_000_000))
        (large,) = llm.generate({"prompt": markup, "multi_modal_data": {"image": grain}}, GREEDY)
        assert len(large.prompt_token_ids) == 2 + 6 * 8
        for data, cause in (
            ({"image": b"nothing"}, "is not a PNG"),
            ({"image": [picture] * 3}, "raise limit_mm_per_prompt"),
            ({"image": 3}, "is of type int"),
            ({"video": [picture]}, "no other kind"),
        ):
            with pytest.raises(ValueError, match=f"Prompt 1: .*{cause}"):
                llm.generate(["Hi", {"prompt": text, "multi_modal_data": data}], GREEDY)


def test_molmo_answers_in_a_jupyter_kernel(molmo, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    noise(*AI2["wide"]["size"]).save(path := tmp_path / "wide.png")
    cell = f"""
from PIL import Image
from phalanx import LLM, SamplingParams
llm = LLM(model={str(molmo)!r}, trust_remote_code=True, dtype="bfloat16", tensor_parallel_size=2)
prompt = {{"prompt": "What is this?", "multi_modal_data": {{"image": Image.open({str(path)!r})}}}}
(result,) = llm.generate(prompt, SamplingParams(temperature=0), use_tqdm=False)
print(len(result.prompt_token_ids), result.outputs[0].token_ids[0])
"""
    kernel, notebook = start_new_kernel(startup_timeout=120)
    try:
        messages = []
        reply = notebook.execute_interactive(cell, output_hook=messages.append, timeout=250)
        assert reply["content"]["status"] == "ok", reply["content"]
        printed = "".join(m["content"]["text"] for m in messages if m["content"].get("name") == "stdout")
        assert printed.split() == [str(AI2["wide"]["prompt_tokens"]), next(iter(AI2["wide"]["top_logprobs"][0]))]
    finally:
        notebook.stop_channels()
        kernel.shutdown_kernel()
