import pytest


@pytest.fixture(scope="session")
def template():
    return (
        "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{{ greeting }}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
