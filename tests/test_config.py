import json

import pytest
import yaml

from jaxseg._utils import config
from jaxseg._utils.config import parse_config, read_config
from jaxseg.errors import JaxsegError
from tests.fuzzing import corruptions

DATA = {"name": "rétine", "sizes": [96, 96.5, None], "inner": {"on": True, "list": [{"a": "@b"}]}}
TEXTS = {
    "a.json": json.dumps(DATA, indent=1, ensure_ascii=False),
    "a.YAML": yaml.safe_dump(DATA, allow_unicode=True),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_marks_and_line_ends_change_nothing(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
    assert read_config(tmp_path / name) == DATA


def _chain(form, length):
    lines = [f"a{i}: &a{i} " + form.format(f"*a{i - 1}", i) for i in range(1, length)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "is_yaml", "message"),
    [
        (" ", False, "empty"),
        ("[1]", False, "keys and values"),
        ('{"a": 1, "a": 2}', False, "two different values"),
        ('{"a": 1,', False, "not valid JSON"),
        ('{"a":' * 70 + "1" + "}" * 70, False, "nested deeper"),
        ('{"a":' + "[" * 10**5, False, "nested deeper"),
        ("a: " + "[" * 600 + "]" * 600, True, "nested deeper"),
        ("a: &a [*a]", True, "nested deeper"),
        (_chain("[{0}, {0}]", 40), True, "limit"),
        (_chain("{{<<: [{0}, {0}], k{1}: 1}}", 400), True, "limit"),
        ("a: !!python/object/apply:print [1]", True, "not valid YAML at line 1"),
        ("a: 2024-13-45", True, "not valid YAML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(monkeypatch, text, is_yaml, message):
    monkeypatch.setattr(config, "MAX_VALUES", 50_000)
    monkeypatch.setattr(config, "MAX_YAML_BYTES", 50_000)
    with pytest.raises(JaxsegError, match=message):
        parse_config(text, "the config", is_yaml=is_yaml)


def test_a_huge_file_is_refused_by_its_size(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(config.MAX_BYTES + 1)
    with pytest.raises(JaxsegError, match="limit of 64 MiB"):
        read_config(tmp_path / "a.json")


@pytest.mark.parametrize("name", TEXTS)
def test_damaged_text_gives_data_or_a_clear_error(tmp_path, name):
    refused = 0
    for data in corruptions(TEXTS[name].encode(), 300):
        (tmp_path / name).write_bytes(data)
        try:
            assert isinstance(read_config(tmp_path / name), dict)
        except JaxsegError as error:
            assert name in str(error)
            refused += 1
    assert refused > 100
