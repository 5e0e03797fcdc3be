import json
from dataclasses import fields

import pytest

from pipeline.results import result_files
from pipeline.results.records import FORMAT, Result, Row
from scripts import generate_schema
from stages.cli.document import Document
from tests.helpers import ROOT, check_schema
from tests.made_up import result, row, truth

jsonschema = pytest.importorskip("jsonschema")

RELEASED_RESULT = ROOT / "tests/released/format-1/result.json"


@pytest.fixture
def document():
    targets, labels = truth(100)
    return result(targets, row("torch fp32", labels, 100), row("ort int8", labels, 200)).to_json()


def test_the_schema_is_up_to_date():
    is_current = generate_schema.SCHEMA_FILE.read_text("utf-8") == generate_schema.render()
    assert is_current, "Run `python scripts/generate_schema.py`."
    jsonschema.Draft202012Validator.check_schema(json.loads(generate_schema.render()))


def test_the_document_has_every_field_of_a_result():
    assert {field.name for field in fields(Result)} <= Document.__annotations__.keys()


def test_users_may_meet_later_fields_but_the_product_prints_none_undescribed(document):
    document["rows"][1] |= {"engine": "a-plug-in", "precision": "fp8"}
    check_schema(document)
    document["rows"][1]["comparison"]["from a later version"] = 1
    jsonschema.validate(document, json.loads(generate_schema.SCHEMA_FILE.read_bytes()))
    with pytest.raises(jsonschema.ValidationError):
        check_schema(document)


@pytest.mark.parametrize("change", [{"top1": 90}, {"feed": "other"}, {"device": "gpu"}, {"latency_ms": {}}])
def test_a_wrong_value_is_refused(document, change):
    document["rows"][0] |= change
    with pytest.raises(jsonschema.ValidationError):
        check_schema(document)


def test_a_commands_fields_are_required_unless_it_failed(document):
    del document["rows"]
    with pytest.raises(jsonschema.ValidationError):
        check_schema(document)
    check_schema(document | {"error": "It failed."})


def test_a_released_result_keeps_every_field_and_gains_its_configuration():
    stored = json.loads(RELEASED_RESULT.read_bytes())
    opened = result_files.open_result(RELEASED_RESULT).result
    upgraded = opened.to_json()
    check_schema(upgraded)
    assert upgraded["format"] == FORMAT == 1
    for old_row, new_row in zip(stored.pop("rows"), upgraded["rows"], strict=True):
        assert old_row.items() <= new_row.items()
        assert new_row["model"] == "original"
    assert stored.items() <= upgraded.items()
    assert [Row.of(old.config, old.feed).id for old in opened.rows] == [old.id for old in opened.rows]
