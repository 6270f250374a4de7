"""A gateway's tokenizer, made from what a replica sends, against the replica's own."""

import json
import shutil
import zlib

import pytest

from phalanx.errors import ConfigError, InvalidRequestError
from phalanx.formats.chat_content import ImagePart
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.model_text import ModelText, read_text, write_text
from phalanx.scheduler.api.vllm.tokenizer import zip_tokenizer
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.text.conversation import Conversation, Message, Tool, ToolCall
from tests.models import GPT2, GRANITE, REAL
from tests.scheduler.text.published import LFM2_STAND_IN, SMOLLM3
from tests.scheduler.text.stand_ins import STAND_INS
from tests.scheduler.text.test_tiktoken_model import folder, ranks  # noqa: F401
from tests.shard.weights.test_tokenizers import CHATML, INTERNLM2, LLAMA, edit, train
from tests.vision.models import save_idefics, save_molmo, save_qwen

PROMPTS = ["", " the Work\n\n世界 🙂  é", "<s> a</s>b<|im_end|><end> [BOS]<|endoftext|>"]
ASKED = [Message("system", "Be brief."), Message("user", "Add <|im_end|> and </s>.")]
CALLED = [Message("assistant", "", [ToolCall("call_1", "add", '{"n": 4}')], reasoning="Hm."), Message("tool", "4")]
CHATS = [
    Conversation(ASKED),
    Conversation([*ASKED, *CALLED], [Tool("add", "Adds.", {"type": "object"})]),
    Conversation([*ASKED, Message("assistant", "<think>So")], continue_final_message=True),
]
PICTURED = Conversation([Message.of("user", [ImagePart(b"", "here"), "What is it?"])])


def loaded(model, **flags):
    return ModelText(config := ModelConfig(str(model), **flags), *load_model(config))


def seen(text):
    """All that a frontend takes from a tokenizer."""
    _, model, tokenizer = text

    def written(chat):
        try:
            return (chat_text := tokenizer.write_chat(chat)), tokenizer.encode_chat(chat_text, add_special_tokens=True)
        except InvalidRequestError as error:
            return str(error)

    side, pretrained = tokenizer.image_side, tokenizer.pretrained
    return {
        "id": text.id,
        "rules": tokenizer.backend.to_str(),
        "prompts": [(ids := tokenizer.encode(prompt), tokenizer.decode(ids)) for prompt in PROMPTS],
        "chats": [written(chat) for chat in [*CHATS, *[PICTURED] * bool(side)]],
        "tokens": (tokenizer.start_token, tokenizer.eos_token_id, pretrained.pad_token_id, pretrained.bos_token_id),
        "formats": (tokenizer.tool_format, tokenizer.reasoning),
        "side": side and (type(side), side.settings, side.frame("Hi", True, True, tokenizer.start_token)),
        "model": (model.vocab_size, model.eos_token_ids, model.sampling_defaults, model.image_settings),
        "flags": (text.flags.served_names, text.flags.image_limit, text.flags.max_logprobs),
    }


def check(text):
    theirs = read_text(write_text(text))
    assert seen(theirs) == seen(text)
    return theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", [REAL, *(pytest.param(n, marks=pytest.mark.large) for n in (GPT2, GRANITE, SMOLLM3))])
def test_a_published_tokenizer(name):
    check(loaded(name))


def test_each_template(tiny):
    for template in [LFM2_STAND_IN, *STAND_INS.values()]:
        theirs = check(loaded(tiny, chat_template=template))
        assert "Add" in theirs.tokenizer.render(CHATS[0])


@pytest.mark.parametrize(("options", "kind"), [(LLAMA, "LlamaTokenizer"), (INTERNLM2, "InternLM2Tokenizer")])
def test_sentencepiece(tmp_path, options, kind):
    train(tmp_path, options, tokenizer_class=kind, chat_template=CHATML, add_bos_token=True)
    assert check(loaded(tmp_path)).tokenizer.encode("the Work")[0] == 1


def test_tiktoken(folder):  # noqa: F811
    assert check(loaded(folder)).tokenizer.start_token == "[BOS]"


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_qwen, save_molmo, save_idefics])
def test_a_model_that_sees(tmp_path, save):
    save(tmp_path)
    assert check(loaded(tmp_path, limit_mm_per_prompt="image=3")).flags.image_limit == 3
    assert not check(loaded(tmp_path, language_model_only=True)).model.image_settings


def test_named_templates_special_tokens_and_flags(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    said = "{{ boi_token }}{{ mood }}{% for m in messages %}{{ m.content }}{% endfor %}"
    templates = [{"name": "default", "template": said}, {"name": "tool_use", "template": "{{ tools }}" + said}]
    extra = {"boi_token": "<boi>"}
    edit(model, "tokenizer_config", chat_template=templates, extra_special_tokens=extra, split_special_tokens=True)
    flags = {"default_chat_template_kwargs": '{"mood": "calm"}', "tool_call_parser": "hermes", "max_logprobs": 3}
    theirs = check(ours := loaded(model, served_model_name=("a", "b"), hf_token="hf_secret", **flags))
    assert theirs.tokenizer.render(CHATS[0]).startswith("<boi>calm")
    assert b"hf_secret" not in zlib.decompress(write_text(ours))
    assert zip_tokenizer(theirs.model, theirs.tokenizer)


def test_the_id_follows_the_text_and_not_the_folder(tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    first, moved = (loaded(each, served_model_name=("a",)).id for each in (tiny, copy))
    assert first == moved != loaded(tiny, served_model_name=("a",), reasoning_parser="qwen3").id


def test_a_tokenizer_that_writes_chats_with_its_own_code_is_refused(tiny):
    text = loaded(tiny)
    pretrained = text.tokenizer.pretrained
    pretrained.__class__ = type("Own", (type(pretrained),), {"apply_chat_template": lambda *_: ""})
    with pytest.raises(ConfigError, match="runs no code from a replica"):
        write_text(text)


def test_a_replica_sets_only_the_flags_of_text(tiny):
    message = pb.ModelText.FromString(zlib.decompress(write_text(loaded(tiny))))
    message.flags_json = json.dumps(json.loads(message.flags_json) | {"allowed_local_media_path": "/"})
    assert read_text(zlib.compress(message.SerializeToString())).flags.allowed_local_media_path is None
    with pytest.raises(ConfigError, match="Cannot read the replica's model"):
        read_text(b"nonsense")
