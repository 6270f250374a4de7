"""Tokenizers, chat templates, tool calls and grammars."""
