"""Messages and tools give the prompt that transformers gives the plain rows, in any container and format."""

import csv
import json
from importlib.util import find_spec
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from covey.chat.template import Template
from covey.data.prompts import Prompts
from covey.data.rows import Rows
from covey.data.source import Data
from tests.helpers import tiny

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.reasoning }}|{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
)
TOKENIZER = tiny.byte_tokenizer(template=TEMPLATE)


def tool(name, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


def row(schema, **arguments):
    call = {"type": "function", "function": {"name": schema["function"]["name"], "arguments": arguments}}
    messages = [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
    ]
    return {"prompt": messages, "tools": [schema]}


TEXT, OPTIONAL = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
ROWS = [
    row(
        tool("weather", ["city"], unit=OPTIONAL, city=TEXT, size={"type": "integer", "default": 3}), city="Oslo", size=2
    ),
    row(tool("scale", ["shape"], shape=TEXT, size={"type": "number", "default": 0.5}), shape="cube", size=1.5),
    row(tool("search", ["query"], query=TEXT, size={"type": "number"}), query="figs"),
    row(tool("now", [])),
]


def prompts(source, template=None, **keys):
    made = Template(TOKENIZER, chat_template=template)
    return [made.render(each) for _, each in Rows(Data(source, **keys))]


def stock(rows, template=None):
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    return [TOKENIZER.apply_chat_template(each["prompt"], tools=each.get("tools"), **options) for each in rows]


def held_in(container, rows, folder):
    path, table = folder / f"rows.{container.rpartition(' ')[2]}", pa.Table.from_pylist(rows)
    match container:
        case "jsonl":
            path.write_text("".join(json.dumps(each) + "\n" for each in rows))
        case "json":
            path.write_text(json.dumps(rows))
        case "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(map(json.dumps, each.values()) for each in rows)])
        case "parquet":
            pq.write_table(table, path)
        case "pandas":
            return pd.DataFrame(rows)
        case "pandas from arrow":
            return table.to_pandas()
        case "datasets":
            return datasets.Dataset(table)
        case "datasets stream":
            return datasets.Dataset(table).to_iterable_dataset()
        case "datasets arrow":
            datasets.Dataset(table).save_to_disk(path)
        case "datasets jsonl":
            datasets.Dataset(table).to_json(path)
        case "datasets csv":
            datasets.Dataset(table).to_csv(path)
    return str(path)


def real_template(name):
    if not (trl := find_spec("trl")):
        pytest.skip("needs TRL, for its chat templates")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@pytest.mark.parametrize(
    "container",
    [
        *("jsonl", "json", "csv", "parquet", "pandas", "pandas from arrow"),
        *("datasets", "datasets stream", "datasets arrow", "datasets jsonl", "datasets csv"),
    ],
)
def test_every_container_gives_the_prompt_of_the_plain_rows(container, tmp_path):
    assert prompts(held_in(container, ROWS, tmp_path)) == stock(ROWS)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe"])
def test_parquet_gives_the_plain_prompt_under_real_templates(name, tmp_path):
    template = real_template(name)
    assert prompts(held_in("parquet", ROWS, tmp_path), template) == stock(ROWS, template)


@pytest.mark.parametrize("container", ["jsonl", "parquet", "datasets"])
def test_real_nulls_and_floats_are_kept(container, tmp_path):
    rows = [
        row(tool("a", [], note=TEXT | {"default": None}, heat={"type": "number", "default": 1.0}), note=None),
        row(tool("b", ["city"], city=TEXT), city="Oslo"),
    ]
    assert prompts(held_in(container, rows, tmp_path)) == stock(rows)


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="needs the Json feature of datasets")
def test_json_typed_columns_are_read_exactly(tmp_path):
    rows = [*ROWS, row(tool("pay", [], sum={"type": "number"}), sum=2.0)]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "rows.parquet")
    assert prompts(dataset) == prompts(str(tmp_path / "rows.parquet")) == stock(rows)


SCHEMA = tool("add", ["a"], a={"type": "integer", "description": "A number."})
PLAIN = row(SCHEMA, a=1)
PLAIN["prompt"][2]["reasoning"] = "hm"
SYSTEM, USER, CALL, RESULT = PLAIN["prompt"]
AS_TEXT = {"name": "add", "arguments": '{"a":1}'}


def add(a: int):
    """Does it.

    Args:
        a: A number.
    """


def with_call(**keys):
    return {"prompt": [SYSTEM, USER, {"role": "assistant", **keys}, RESULT]}


SPELLINGS = {
    "bare tool": {"tools": [SCHEMA["function"]]},
    "flat tool": {"tools": [{"type": "function", **SCHEMA["function"], "strict": None}]},
    "tools as text": {"tools": json.dumps([SCHEMA])},
    "python function": {"tools": [add]},
    "functions": {"tools": None, "functions": [SCHEMA["function"]]},
    "function_call": {
        "prompt": [
            {"role": "developer", "content": [{"type": "text", "text": "be "}, {"type": "text", "text": "brief"}]},
            USER,
            {"role": "assistant", "content": None, "function_call": AS_TEXT, "reasoning_content": "hm"},
            {"role": "function", "name": "add", "content": "7"},
        ]
    },
    "arguments as text": with_call(content=None, thinking="hm", tool_calls=[{"id": "c", "function": AS_TEXT}]),
    "bare call": with_call(reasoning="hm", tool_calls=[{"name": "add", "arguments": {"a": 1}}]),
    "thinking part": with_call(content=[{"type": "thinking", "thinking": "hm"}], tool_calls=CALL["tool_calls"]),
    "responses items": {
        "prompt": [
            SYSTEM,
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "go"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "c", **AS_TEXT},
            {"type": "function_call_output", "call_id": "c", "output": "7"},
        ]
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", [None, "qwen3", "gptoss"])
def test_every_format_gives_the_same_prompt(spelling, name):
    template = name and real_template(name)
    expected = PLAIN | with_call(**CALL, reasoning_content="hm", thinking="hm")
    assert prompts([PLAIN | SPELLINGS[spelling]], template) == stock([expected], template)


@pytest.mark.parametrize("tools", [[add], [SCHEMA["function"]]])
def test_the_tools_setting_takes_the_formats_of_a_row(tools):
    assert prompts([{"prompt": PLAIN["prompt"]}], tools=tools) == stock([PLAIN])


def test_a_developer_message_is_the_rows_system_message():
    assert prompts([PLAIN | SPELLINGS["function_call"]], system="other") == stock([PLAIN])


def test_a_template_gets_the_format_that_it_reads():
    template = (
        "{% for t in tools %}{{ t.name }};{% endfor %}{% for m in messages if m.tool_calls %}"
        "{{ m.thinking }}{{ m.tool_calls[0].name + m.tool_calls[0].arguments }}{% endfor %}"
    )
    assert prompts([PLAIN], template) == ['add;hmadd{"a": 1}']


def test_other_columns_reach_rewards_as_they_were_written():
    given = {"messages": SPELLINGS["function_call"]["prompt"], "functions": ["sin", "cos"]}
    ((_, read),) = Rows(Data([given]))
    assert {name: read[name] for name in given} == given
    assert "tools" not in read


def test_converted_rows_keep_the_checksum_that_stored_runs_have(tmp_path):
    reasoned = {"prompt": [{"role": "developer", "content": "x"}, USER, {**CALL, "content": "y", "tool_calls": None}]}
    sources = [
        Data(held_in("parquet", ROWS, tmp_path)),
        Data([PLAIN | SPELLINGS[name] for name in ("bare tool", "arguments as text", "functions")]),
        Data([reasoned], system="other", tools=[SCHEMA["function"]]),
    ]
    checksums = [Prompts(Rows(data), Template(TOKENIZER), None).checksum() for data in sources]
    assert checksums == [2487311172, 1024025918, 1160553830]  # as format 1 stored them
