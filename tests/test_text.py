import pytest

from jaxcount.text import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "é", "åäö", "names: [½°]", "image;x;y;class\r\na.jpg;1;2;Küken €\r\n"])
def test_short_text_is_decoded_exactly(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_invalid_bytes_are_rejected():
    with pytest.raises(UnicodeError, match="not UTF-8, UTF-16 or cp1252"):
        decode_text(b"hen\x81\xff")
