import pytest

from kvcodec import KVCodecError
from kvcodec.evaluation.texts import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_texts_are_read_as_editors_save_them(encoding, newline, tmp_path):
    (tmp_path / "a").write_text("“café”\nau lait\n", encoding, newline=newline)
    assert read_text(tmp_path / "a") == "“café”\nau lait\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_texts_that_mislead_a_guesser_are_read_right(encoding, tmp_path):
    declared = '<?xml version="1.0" encoding="koi8-r"?>é'
    for text in ("", "é", "€5", "£1", "\x1b[31mred\x1b[0m", declared, "a" * 300_000 + "é"):
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["你好世界", "\U0001f601"])
def test_a_marked_text_that_is_cut_short_is_refused(text, encoding, tmp_path):
    (tmp_path / "a").write_bytes(text.encode(encoding)[:-1])
    with pytest.raises(KVCodecError, match="not a text file"):
        read_text(tmp_path / "a")


def test_a_binary_file_is_no_text(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(256)))
    with pytest.raises(KVCodecError, match="not a text file"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_an_encoding_that_could_only_be_guessed_is_refused(encoding, tmp_path):
    (tmp_path / "a").write_text("今日は、良い天気です。\n" * 20, encoding)
    with pytest.raises(KVCodecError, match="save it as UTF-8"):
        read_text(tmp_path / "a")
