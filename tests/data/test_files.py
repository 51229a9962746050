"""Files as people save them, and `covey data`."""

import csv
import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey import InputError, parts
from covey.data.readers import csv_rows, json_rows
from covey.data.rows import Rows
from covey.data.source import Data

ROWS = [
    {"prompt": "café, “please”", "want": "007"},
    {"prompt": 'say "a;b"\nthen stop', "want": "1/2"},
    {"prompt": "none", "want": "NA"},
]
RUSSIAN = "привет"
BODY = '"café, “please”",007\n"say ""a;b""\nthen stop",1/2\nnone,NA\n'
CSV = "prompt,want\n" + BODY
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator, end="\n"):
    lines = [("prompt", "want"), *((row["prompt"].replace('"', '""').join('""'), row["want"]) for row in ROWS)]
    return "".join(separator.join(line) + end for line in lines)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row for _, row in Rows(parts.build(Data, {"path": tmp_path / name, **keys}))]

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", LINES)], ids=["csv", "jsonl"])
def test_encodings_and_line_ends(read, name, text, end, encoding):
    assert read(name, text.replace("\n", end).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("a.csv", table(separator)) for separator in (";", "\t", "|", ", ")),
        ("a.TSV", table("\t")),
        ("a.txt", table("\t")),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", table(",", ",\n")),
        ("a.csv", "\n  \n" + CSV + ",\n,,\n\n"),
        ("a.csv", "Prompt,\n,\n" + CSV),
        ("a.csv", "# Exported: today, by me\nSource,survey\n" + CSV),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", " PROMPT ,Want\u00a0\n" + BODY),
        ("a.csv", CSV.replace("none", "prompt,want\nnone")),
        ("a.csv", CSV.replace("none", "\ufeffprompt,want\nnone")),
        ("a.csv", CSV + "\x1a"),
        ("a.json", json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]})),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.json", LINES),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", "// exported\n" + json.dumps(ROWS, indent=2).replace("}\n]", "},\n]")),
        ("a.json", json.dumps({"version": 1, "authors": [{"name": "x"}], "data": ROWS})),
        ("a.jsonl", "".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", LINES.replace("\n", "\n \n\ufeff")),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_other_layouts_give_the_same_rows(read, name, text):
    assert read(name, text) == ROWS


def test_cells_as_pandas_saves_them(read):
    turns = [{"role": "system", "content": "it's {a} {b}"}, {"role": "user", "content": "'a' \"b\""}]
    csv.writer(file := io.StringIO()).writerows([["prompt"], [np.array(turns)]])
    assert read("a.csv", file.getvalue()) == [{"prompt": turns}]
    (row,) = read("a.jsonl", '{"instruction": "a", "input": NaN, "system": NaN}')
    assert row["prompt"] == [{"role": "user", "content": "a"}]


@pytest.mark.parametrize("layout", ["```json\n[%s]\n```", "// exported\n[%s,]", "%s", '{"tools": [%s]}'])
def test_a_file_of_tools_is_read_as_leniently_as_rows(read, tmp_path, layout):
    tool = {"type": "function", "function": {"name": "add", "strict": True}}
    (tmp_path / "tools.json").write_text(layout % json.dumps(tool))
    assert read("a.csv", "question\nhi", tools=tmp_path / "tools.json")[0]["tools"] == [tool]


def test_plain_tables(read):
    assert read("a.csv", "prompt\nOne, two\nThree, four\n") == [{"prompt": "One, two"}, {"prompt": "Three, four"}]
    assert read("a.tsv", 'prompt\twant\n"Hi" she said\t 1\n') == [{"prompt": '"Hi" she said', "want": " 1"}]
    assert read("a.csv", ",prompt\n0," + "x" * 300_000) == [{"index": "0", "prompt": "x" * 300_000}]
    assert read("a.csv", "Title\nFrage;N\na;1\n", columns={"Frage": "prompt"}) == [{"prompt": "a", "n": "1"}]
    made = read("a.csv", "a,b\n1,2\ninput,3\n", transform=lambda row: {"prompt": row["a"]})
    assert [row["prompt"] for row in made] == ["1", "input"]
    assert read("a.csv", f"prompt\n{RUSSIAN}".encode("cp1251"), encoding="cp1251") == [{"prompt": RUSSIAN}]


@given(st.lists(st.tuples(*[st.text('ab ,;"\n\t', min_size=1).map("x".__add__)] * 2)), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(cells, separator):
    csv.writer(file := io.StringIO(), delimiter=separator, lineterminator="\n").writerows([("prompt", "b"), *cells])
    file.seek(0)
    assert [tuple(row.values()) for _, row in csv_rows.read(file, "", {"prompt"})] == cells


@pytest.mark.parametrize("chunk", range(1, 12))
def test_json_values_may_straddle_reads(monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    row = {"prompt": "é👩 \\", "n": [-1.5e-7, True, None, float("-inf")]}
    found = list(json_rows.read(io.StringIO(f"// a\n{json.dumps(row)}\n\n{json.dumps(row)}"), "f", {"prompt"}))
    assert found == [("f, line 2", row), ("f, line 4", row)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV + "one, two,3\n", "a.csv, line 6: the row has 3 cell"),
        ("a.csv", CSV + "one\n", "line 6: the row has 1 cell"),
        ("a.csv", CSV + '"one,2\nthree,4\n', "line 6: a quote is opened and never closed"),
        ("a.csv", CSV + '"one" two,2\n', "line 6: text follows a closing quote"),
        ("a.csv", "prompt,a,a\n1,2,3\n", "line 1: the header names 'a' twice"),
        ("a.csv", "prompt,,a\n1,2,3\n", "line 2: '2' is in a column without a name"),
        ("a.csv", "a,b;c\n1,2;3\n", "sep="),
        ("a.csv", "prompt,input\n,b\n", "line 2: the prompt is empty"),
        ("a.csv", "prompt,want\n", "no rows"),
        ("a.csv", "text,kind\na,question\nb,fact\nc,question\n", "line 2: there is no prompt among text, kind"),
        ("a.csv", "prompt\na—b—c—d".encode("cp1252"), "line 2: this is not UTF-8.*`encoding: "),
        ("a.csv", "prompt\né\n".encode() + b"\xe9\n", "line 3: this is not UTF-8"),
        ("a.csv", b"PK\x03\x04\x14\x00\x08\x00\xb5\x9c", "workbook"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "never ends"),
        ("a.json", '[{"prompt": "a"},\n{"other": "b"}]', "line 2, row 2: there is no prompt"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several arrays"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ("a.jsonl", '{"prompt": ' + "[" * 5000, "nested too deeply"),
        ("a.jsonl", LINES + json.dumps({"prompt": "x" * 20_000}), "line 4: this row is over the limit"),
        ("a.csv", CSV + '"' + "x\n" * 20_000, "line 6: this row is over the limit"),
        ("a.parquet", "prompt", "as Parquet"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_broken_file_is_explained(read, monkeypatch, name, text, message):
    monkeypatch.setattr("covey.text_files.MAX_ROW_CHARACTERS", 10_000)
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_the_command_reads_run_files_and_flags_and_escapes_control_characters(covey):
    (covey.folder / "odd.csv").write_text("ask\n\x1b[2J\x9b\u202eé\n", encoding="utf-8")
    assert covey("data", "odd.csv", "--data.columns.ask", "prompt") == (0, '{"prompt": "\\u001b[2J\\u009b\\u202eé"}\n')
    code, text = covey("data", "run.yaml", "--data.holdout", "2")
    assert (code, len(text.splitlines())) == (0, 4)
    assert covey("data", "run.yaml", "--steps", "2")[0] == covey("data")[0] == covey("data", "gone.csv")[0] == 2


def test_the_command_needs_no_heavy_library_and_survives_a_closed_pipe(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\n" + "some words\n" * 50_000)
    script = "import sys; sys.modules.update(torch=None, transformers=None, datasets=None); import covey.cli.main as m"
    command = [sys.executable, "-c", script + "; m.main()", "data", tmp_path / "a.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert json.loads(child.stdout.readline()) == {"prompt": "some words"}
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)
