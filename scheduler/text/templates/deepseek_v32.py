# ruff: noqa: RUF001
"""A chat template for DeepSeek-V3.2, which is published with a Python encoder in place of one.

The template writes the text that the encoder writes. It also takes conversations that the encoder refuses or leaves
open, such as calls of which only some have results.
"""

DSML = "｜DSML｜"
"""A token, which is part of every tag of a call."""
ASSISTANT = "<｜Assistant｜>"

_ABOUT_TOOLS = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<{DSML}function_calls>" block like the following as part of your reply to the \
user:
<{DSML}function_calls>
<{DSML}invoke name="$FUNCTION_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$FUNCTION_NAME2">
...
</{DSML}invoke>
</{DSML}function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should \
use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types \
(numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. \
Here is an example:

<{DSML}function_calls>
...
</{DSML}function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
"""
"""The model was trained on these very words."""

CHAT_TEMPLATE = r"""
{%- set thinks = thinking if thinking is defined else enable_thinking -%}
{%- set task = namespace(start=-1) -%}
{%- for message in messages -%}
    {%- if message.role == 'user' %}{% set task.start = loop.index0 %}{% endif -%}
{%- endfor -%}
{{- '<｜begin▁of▁sentence｜>' ~ (messages[0].content if messages[0].role == 'system' else '') -}}
{%- if tools -%}
    {{- '\n\n' }}ABOUT_TOOLS<functions>{{ '\n' -}}
    {%- for tool in tools %}{{ (tool.function or tool) | tojson ~ '\n' }}{% endfor -%}
    {{- '</functions>\n' -}}
{%- endif -%}
{%- for message in messages -%}
    {%- set keeps_thought = thinks and loop.index0 >= task.start -%}
    {%- set lead = '<think>' if keeps_thought else '</think>' -%}
    {%- set is_answered = add_generation_prompt or not loop.last -%}
    {%- if message.role == 'system' and not loop.first -%}
        {{- raise_exception('Only the first message can be a system message.') -}}
    {%- elif message.role == 'user' -%}
        {{- '<｜User｜>' ~ message.content ~ ('<｜Assistant｜>' ~ lead if is_answered else '') -}}
    {%- elif message.role == 'tool' -%}
        {{- '\n\n<function_results>' if loop.first or loop.previtem.role != 'tool' -}}
        {{- '\n<result>' ~ message.content ~ '</result>' -}}
        {%- if loop.last or loop.nextitem.role != 'tool' -%}
            {{- '\n</function_results>' ~ ('\n\n' ~ lead if is_answered else '') -}}
        {%- endif -%}
    {%- elif message.role == 'assistant' -%}
        {{- (message.reasoning_content or message.reasoning or '') ~ '</think>' if keeps_thought -}}
        {{- message.content -}}
        {%- for wrapped in message.tool_calls or [] -%}
            {%- set call = wrapped.function or wrapped -%}
            {{- '\n\n<｜DSML｜function_calls>' if loop.first -}}
            {{- '\n<｜DSML｜invoke name="' ~ call.name ~ '">\n' -}}
            {{- call.arguments if call.arguments is string -}}
            {%- for key, value in (call.arguments if call.arguments is mapping else {}) | items -%}
                {{- '<｜DSML｜parameter name="' ~ key ~ '" string="' -}}
                {{- 'true">' ~ value if value is string else 'false">' ~ value | tojson -}}
                {{- '</｜DSML｜parameter>' ~ ('' if loop.last else '\n') -}}
            {%- endfor -%}
            {{- '\n</｜DSML｜invoke>' ~ ('\n</｜DSML｜function_calls>' if loop.last else '') -}}
        {%- endfor -%}
        {{- '<｜end▁of▁sentence｜>' -}}
    {%- endif -%}
    {{- '<｜Assistant｜>' ~ lead if loop.last and add_generation_prompt and message.role not in ('user', 'tool') -}}
{%- endfor -%}
""".replace("ABOUT_TOOLS", _ABOUT_TOOLS)
