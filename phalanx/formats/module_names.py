"""Matches an adapter's modules to a checkpoint's."""

import re

_WRAPPERS = re.compile(r"^((model|transformer|backbone|language_model|text_model)\.)+")


def module_key(name: str) -> str:
    """A module's name within the text model.

    PEFT names a module as transformers nests it, and that nesting differs between checkpoints and between releases.
    """
    return _WRAPPERS.sub("", name)
