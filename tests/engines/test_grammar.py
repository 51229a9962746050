"""Sampling under a regular expression or a JSON schema."""

import json
import re

import jsonschema
import pytest

from covey import InputError
from tests.helpers import tiny
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 30}, "size": {"enum": ["small", "größer"]}},
    "required": ["n", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    tiny.model(vocab_size=300).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("fast_path", [True, False])
def test_completions_match_the_regex_and_keep_the_whole_vocabularys_log_probs(train, start, fast_path, capsys):
    pattern = r"(abc|é){1,2}[a-e]\d{1,3}"
    result = train(model=start, sampling={"regex": pattern, "max_tokens": 30}, optimizer=PLAIN_SGD, fast_path=fast_path)
    rollouts = assert_step_matches(result, start)
    assert all(re.fullmatch(pattern, line["completion"]) and line["finish"] == "stop" for line in rollouts)
    assert len({line["completion"] for line in rollouts}) > 6
    assert result.metrics[0]["sampler_gap"] < 1e-5
    assert "biases the gradient" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["mapping", "text", "file"])
def test_completions_match_the_schema(train, start, tmp_path, form):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    schema = {"mapping": SCHEMA, "text": json.dumps(SCHEMA), "file": tmp_path / "schema.json"}[form]
    keys = {"eval_data": tiny.ROWS, "eval_sampling": {"temperature": 0}}
    result = train(model=start, sampling={"json_schema": schema, "max_tokens": 80, "top_k": 5}, **keys)
    for name in ("rollouts.jsonl", "eval_rollouts.jsonl"):
        for line in tiny.lines(result.out / name):
            jsonschema.validate(json.loads(line["completion"]), SCHEMA)
    assert "additionalProperties: false" in (result.out / "run.yaml").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"regex": "(a"}, "sampling.regex cannot be used"),
        ({"regex": r"(a)\1"}, "sampling.regex cannot be used"),
        ({"json_schema": {"type": "banana"}}, "sampling.json_schema cannot be used"),
        ({"json_schema": "{broken"}, "not valid JSON"),
        ({"regex": "a", "json_schema": SCHEMA}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "cannot have ignore_eos"),
    ],
)
def test_a_bad_grammar_is_named_before_the_weights_load(train, start, no_weights, sampling, message):
    with pytest.raises(InputError, match=message):
        train(model=start, sampling=sampling)
