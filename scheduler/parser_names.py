"""The values of --tool-call-parser and --reasoning-parser. A new format is one module and one line here.

Each key is `module:attribute`, and each value lists the format's names, of which the first is its own. Without a flag,
the first format with a sign in the chat template is used, so the order of the lines matters.
"""

TOOL_PARSERS = {
    # In text/tools/. Each is a `ToolFormat`.
    "gpt_oss:FORMAT": ("openai",),
    "granite:FORMAT": ("granite",),
    "mistral:FORMAT": ("mistral",),
    "deepseek_v3:V3": ("deepseek_v3",),
    "deepseek_v3:V31": ("deepseek_v31",),
    "deepseek_v32:FORMAT": ("deepseek_v32",),
    "kimi_k2:FORMAT": ("kimi_k2",),
    "minimax_m2:FORMAT": ("minimax_m2",),
    "gemma4:FORMAT": ("gemma4",),
    # Before Hermes, because GLM's and Qwen3-Coder's templates have Hermes's tags too.
    "glm:GLM45": ("glm45",),
    "glm:GLM47": ("glm47",),
    "qwen3_coder:FORMAT": ("qwen3_coder", "qwen3_xml"),
    "hermes:FORMAT": ("hermes", "granite4"),
    "llama3:FORMAT": ("llama3_json", "llama4_json"),
    # vLLM has this name from a plugin that comes with the model.
    "nemotron_json:FORMAT": ("nemotron_json",),
    "lfm2:FORMAT": ("lfm2",),
}
REASONING_PARSERS = {
    # In text/replies/. Each is an instance of `Think` or of a subclass.
    "reasoning:HARMONY": ("openai_gptoss",),
    "reasoning:THOUGHT_CHANNEL": ("gemma4",),
    "reasoning:THINK": (
        "deepseek_r1",
        "deepseek_v3",
        "qwen3",
        "glm45",
        "glm47",
        "kimi_k2",
        "minimax_m2",
        "nemotron_v3",
    ),
    # Only the flag chooses this one.
    "reasoning:THINK_IN_TEXT": ("minimax_m2_append_think",),
}
TOOL_PARSER_NAMES = sorted(name for names in TOOL_PARSERS.values() for name in names)
REASONING_PARSER_NAMES = sorted(name for names in REASONING_PARSERS.values() for name in names)
