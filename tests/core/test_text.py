import json

import pytest

from dflash_forge import ForgeError
from dflash_forge.core import files, limits
from dflash_forge.core.jsontext import read_json_object

VALUE = {"a": 1, "url": "http://x/#y, ]", "list": [1, 2], "name": "é"}
TEXT = json.dumps(VALUE, indent=2, ensure_ascii=False)


def read(tmp_path, data):
    (tmp_path / "config.json").write_bytes(data)
    return read_json_object(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (TEXT.replace("\n", "\r\n\r\n").encode(), None, ""),
        (TEXT.encode("utf-8-sig"), "json-encoding", "byte-order mark"),
        (TEXT.encode("utf-16"), "json-encoding", "UTF-16"),
        (TEXT.encode("utf-16-be"), "json-encoding", "UTF-16"),
        (TEXT.replace('"a": 1,', '"a": 1, // "why"').encode(), "json-comment", "line 2"),
        (("/* one\ntwo */" + TEXT).encode(), "json-comment", "line 1"),
        (("# note\n" + TEXT).encode(), "json-comment", "line 1"),
        (TEXT.replace("2\n", "2,\n").encode(), "json-trailing-comma", "line 6"),
        (TEXT.replace("{", '{"a": 0,').encode(), "json-duplicate-key", "lines 1, 2"),
    ],
)
def test_files_as_people_save_them(tmp_path, data, code, words):
    document = read(tmp_path, data)
    assert document.value == VALUE
    assert [finding.code for finding in document.findings] == ([code] if code else [])
    assert all(words in finding.message for finding in document.findings)


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b" \n", "file-empty", "empty"),
        (b"<!doctype html><html></html>", "file-html", "HTML"),
        (b"[1]", "json-not-object", "object"),
        (b'{\n"a": True}', "json-invalid", "Python"),
        (b'{"a": 1\n"b": 2}', "json-invalid", "line 2"),
        (b"```json\n{}\n```", "json-invalid", "Markdown"),
        ('{\u00a0"a": 1}'.encode(), "json-invalid", "no-break space"),
        ("{\u201ca\u201d: 1}".encode(), "json-invalid", "left double quotation mark"),
        (b'{"a": [1,', "json-invalid", "stops early"),
        (b'{"a": NaN}', "json-invalid", "NaN"),
        ('{"a": "é"}'.encode("cp1252"), "text-encoding", "UTF-8"),
        (b'{"a":' + b"[" * 65 + b"]" * 65 + b"}", "limit-exceeded", "deep"),
        (b"[" * 100_000, "limit-exceeded", "deep"),
        (b" " * limits.CONFIG_BYTES + b"{}", "limit-exceeded", "larger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_explained(tmp_path, data, code, words):
    with pytest.raises(ForgeError, match=words) as caught:
        read(tmp_path, data)
    assert caught.value.finding.code == code
    assert "config.json" in caught.value.finding.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_is_read_however_it_was_saved(encoding):
    saved = "café\r\ntwo\rthree\n".encode(encoding)
    assert files.decode_saved_text(saved, "prompts.txt") == "café\ntwo\nthree\n"
    with pytest.raises(ForgeError) as caught:
        files.decode_saved_text("\r\n<!DOCTYPE html>".encode(encoding), "prompts.txt")
    assert caught.value.finding.code == "file-html"
