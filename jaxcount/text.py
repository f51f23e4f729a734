"""Decoding of the text files that users supply, and comparison of the names in them."""

import math
import unicodedata

ENCODINGS = ("utf_8", "utf_16", "cp1252")


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 with a byte order mark, or cp1252, and removes the byte order mark.

    Raises:
        UnicodeError: If `data` is valid in none of these encodings.
    """
    from charset_normalizer import from_bytes

    # The statistics of natural language misjudge short files and tables, so only validity selects the encoding.
    match = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=list(ENCODINGS), preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError("the text is not UTF-8, UTF-16 or cp1252")
    return str(match)


def normalize_name(name: str) -> str:
    """Returns `name` in NFC, without surrounding whitespace."""
    return unicodedata.normalize("NFC", name.strip())


def fold_name(name: str) -> str:
    """Returns a key that is equal for names that differ only in case or Unicode normalization."""
    return normalize_name(normalize_name(name).casefold())
