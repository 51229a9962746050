"""The manual's table of keys gives the defaults that a run really has."""

import json
import re

import pytest

from covey import parts
from covey.config import schema, settings
from covey.redaction import leaves

DEFAULTS = dict(re.findall(r"^\| `([\w.]+)` \| .* \| (.*) \|$", schema.reference(), re.MULTILINE))


def by_dotted_key(keys):
    return {".".join(map(str, path)): value for path, value in leaves(keys)}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"sampling": {"max_tokens": 9, "temperature": 0.5, "top_p": 0.9}, "eval_sampling": {"top_k": 1}},
        {"lag": 1},
        {"episode": "agent.py:play"},
        {"recipe": "gspo"},
    ],
    ids=["plain", "eval_sampling", "lag", "episode", "recipe"],
)
def test_a_key_that_is_left_out_has_its_listed_default_unless_its_section_names_the_key_that_decides(keys):
    run = settings.from_mapping({"model": "org/name", "data": "rows.jsonl", "rewards": "exact"}, keys)
    for key, value in by_dotted_key(parts.dump(run, settings.Run)).items():
        listed, section = DEFAULTS.get(key, ""), DEFAULTS.get(key.partition(".")[0], "")
        if listed.startswith("`") and key not in by_dotted_key(keys) and key != "data":
            shown = f"`{value if isinstance(value, str) else json.dumps(value)}`"
            assert shown in listed or any(f"`{other}`" in section for other in keys), key


def test_keys_that_two_sections_share_have_their_defaults_listed_once():
    assert DEFAULTS["eval_sampling.top_p"] == "that of `sampling.top_p`"
    assert [key for key in DEFAULTS if key.startswith(("eval_data.", "demonstrations.data."))] == []
