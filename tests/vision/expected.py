"""What transformers makes of a conversation with pictures."""

import json

import torch
import transformers


def transformers_steps(folder, parts, steps):
    """For a user's turn of texts and pictures: the prompt, the greedy tokens, and each one's log-probabilities."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = transformers_inputs(folder, model.config.model_type, parts)
    model.generation_config.eos_token_id = None
    # Rows that pad the vocabulary are never sampled here.
    known = len(transformers.PreTrainedTokenizerFast.from_pretrained(folder))
    model.generation_config.suppress_tokens = list(range(known, model.lm_head.out_features)) or None
    made = model.generate(
        **inputs, max_new_tokens=steps, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    return prompt, made.sequences[0, len(prompt) :].tolist(), torch.cat(made.logits)[:, :known].log_softmax(1)


def transformers_inputs(folder, model_type, parts):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], chat_template=template, add_generation_prompt=True, tokenize=False
    )
    pictures = [part for part in parts if not isinstance(part, str)]
    # The whole processors of the Qwen families and SmolVLM2 need torchvision, for video.
    if not model_type.startswith("qwen"):
        family = "SmolVLM" if model_type == "smolvlm" else "Idefics3"
        images = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
        each = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        return transformers.Idefics3Processor(images, tokenizer, each)(images=pictures, text=text, return_tensors="pt")
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    first, *rest = text.split("<|image_pad|>")
    counts = inputs["image_grid_thw"].prod(1) // 4
    text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts.tolist(), rest, strict=True))
    input_ids = tokenizer(text, return_tensors="pt")["input_ids"]
    is_image = input_ids == tokenizer.convert_tokens_to_ids("<|image_pad|>")
    return {**inputs, "input_ids": input_ids, "mm_token_type_ids": is_image.int()}
