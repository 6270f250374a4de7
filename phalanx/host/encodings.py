"""Text files, as people save them."""


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with its mark, with any system's line ends. Raises UnicodeDecodeError."""
    text = data.decode(encoding_of(data), errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")
