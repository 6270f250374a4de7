# ruff: noqa: RUF001
"""Short templates that write calls and thought as published ones do, with the habits that Phalanx works around."""

from phalanx.scheduler.text.templates import deepseek_v32

_TASK = (
    "{% set task = namespace(start=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set task.start = loop.index0 %}{% endif %}{% endfor %}"
)
_THOUGHT = "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content and loop.index0 > task.start }}"
_VALUE = "{{ v if v is string else v | tojson }}"


def _glm(gap):
    return (
        f"{_TASK}{{{{ tools | tojson if tools }}}}{{% for m in messages %}}<|{{{{ m.role }}}}|>{_THOUGHT}"
        f"{{{{ m.content }}}}{{% for c in m.tool_calls %}}<tool_call>{{{{ c.function.name }}}}{gap}"
        f"{{% for k, v in c.function.arguments.items() %}}<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{_VALUE}"
        f"</arg_value>{gap}{{% endfor %}}</tool_call>{{% endfor %}}{{% endfor %}}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )


def _deepseek(call):
    """It shows no tools, and takes arguments only as a string."""
    return (
        "{% for m in messages %}{{ {'user': '<｜User｜>', 'assistant': '<｜Assistant｜>'}[m.role] }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<｜tool▁calls▁begin｜>' if loop.first }}<｜tool▁call▁begin｜>"
        f"{{{{ {call} }}}}<｜tool▁call▁end｜>{{{{ '<｜tool▁calls▁end｜>' if loop.last }}}}{{% endfor %}}{{% endfor %}}"
        "{% if add_generation_prompt %}<｜Assistant｜>"
        "{{ '<think>' if thinking is defined and thinking else '</think>' }}{% endif %}"
    )


STAND_INS = {
    "deepseek_v3": _deepseek(
        r"c['type'] + '<｜tool▁sep｜>' + c.function.name + '\n```json\n' + c.function.arguments + '\n```'"
    ),
    "deepseek_v31": _deepseek("c.function.name + '<｜tool▁sep｜>' + c.function.arguments"),
    "deepseek_v32": deepseek_v32.CHAT_TEMPLATE,
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "kimi_k2": (
        _TASK + "{{ '<|im_system|>tool_declare' ~ (tools_ts_str or tools | tojson) if tools }}{% for m in messages %}"
        "<|im_{{ m.role }}|>" + _THOUGHT + "{{ '## Return of ' ~ m.tool_call_id ~ ' ' if m.role == 'tool' }}"
        "{{ m.content }}{% for c in m.tool_calls %}{{ '<|tool_calls_section_begin|>' if loop.first }}"
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
        "{{ '<|tool_calls_section_end|>' if loop.last }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|><think>"
        "{{ '</think>' if thinking is defined and not thinking }}{% endif %}"
    ),
    "minimax_m2": (
        _TASK + "{{ tools | tojson if tools }}{% for m in messages %}]~b]{{ m.role }}" + _THOUGHT + "{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<minimax:tool_call>\\n' if loop.first }}"
        '<invoke name="{{ c.function.name }}">\n{% for k, v in c.function.arguments.items() %}'
        '<parameter name="{{ k }}">' + _VALUE + "</parameter>\n{% endfor %}</invoke>\n"
        "{{ '</minimax:tool_call>' if loop.last }}{% endfor %}[e~[{% endfor %}"
        "{{ ']~b]assistant<think>\\n' if add_generation_prompt }}"
    ),
    # The text beside a turn's calls comes after them.
    "gemma4": (
        '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
        "{% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}" + _TASK + "{{ value(tools) if tools }}"
        "{% for m in messages %}<|turn>{{ m.role }}{% if m.reasoning_content and loop.index0 > task.start %}"
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}{% for c in m.tool_calls %}"
        "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>{% endfor %}"
        "{{ m.content }}<turn|>{% endfor %}{% if add_generation_prompt %}<|turn>assistant"
        "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"
    ),
}
