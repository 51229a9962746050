"""Titles, rules and totals around a table's rows, in text files and in Excel workbooks."""

import csv
import datetime
import io

import openpyxl
import pytest

from covey import InputError
from covey.data.rows import EVAL_SPLITS, TRAIN_SPLITS, Rows
from covey.data.source import Data

HEADER = ["prompt", "answer"]
BODY = [["Add 2 and 2", 4], ["Halve 5", 2.5], ["Double 600", 1200]]
CLEAN = [{"prompt": prompt, "answer": str(answer)} for prompt, answer in BODY]


def rows_in(path, defaults=TRAIN_SPLITS, **keys):
    return [row for _, row in Rows(Data(str(path), **keys), defaults=defaults)]


def workbook(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


@pytest.fixture(params=["csv", "xlsx"])
def read(request, tmp_path):
    def read(lines):
        path = tmp_path / f"a.{request.param}"
        if request.param == "xlsx":
            return rows_in(workbook(path, Sheet1=lines))
        csv.writer(text := io.StringIO()).writerows(lines)
        path.write_bytes(text.getvalue().encode())
        return rows_in(path)

    return read


@pytest.mark.parametrize(
    "titles",
    [
        [["Problem"]],
        [["Problem", "Fractions"]],
        [["Problem", "Set 3"], ["Author", "Ann"]],
        [["Problem", "Week", "3"], []],
        [["Question", "Bank"], ["-----", "-----"]],
    ],
    ids=str,
)
def test_a_title_that_starts_with_a_prompt_columns_name_is_no_header(read, titles):
    assert read([*titles, HEADER, *BODY]) == CLEAN


def test_a_title_above_unfamiliar_columns(read):
    lines = [["question", "german"], ["dog", "Hund"], ["cat", "Katze"]]
    for titles in ([["Problem", "Set 3"]], [["Problem", "Words"], []]):
        assert [row["german"] for row in read([*titles, *lines])] == ["Hund", "Katze"]
    with pytest.raises(InputError, match=r"1: the header could be \['Problem', 'Words'\], or \['question', 'german'\]"):
        read([["Problem", "Words"], *lines])


@pytest.mark.parametrize(
    "footer",
    [
        [["Total", 1206.5]],
        [[], ["GRAND TOTAL:", "1,206.50"]],
        [["Summe", "1206,5"]],
        [["Total points", 1206.5], ["Average", 402.17], ["Count", 3]],
        [["Total: 3 questions"]],
    ],
    ids=str,
)
def test_a_row_of_totals_is_left_out_and_reported(read, caplog, footer):
    assert read([HEADER, *BODY, *footer]) == CLEAN
    assert caplog.text.count("leaving out the row of totals") == len(list(filter(None, footer)))


def test_subtotals_are_left_out(read):
    assert read([HEADER, *BODY[:2], ["Subtotal", 6.5], BODY[2], ["Subtotal", 1200], ["Total", 1206.5]]) == CLEAN


@pytest.mark.parametrize("figure", [7, ""])
def test_a_last_row_that_may_be_totals_is_refused(read, figure):
    with pytest.raises(InputError, match=r" 5: the last row, .*, looks like totals"):
        read([HEADER, *BODY, ["Total", figure]])


@pytest.mark.parametrize(
    "lines",
    [
        [*BODY, ["What is the total?", 1206.5]],
        [*BODY, ["Sum 1200 and 6.5", 1206.5]],
        [*BODY, ["Total", "Gesamt"]],
        [["total", 5], *BODY],
        [["question", 8], *BODY],
        [["problem", "Aufgabe"], *BODY],
        [["---", "O"], *BODY],
    ],
    ids=lambda lines: str([line for line in lines if line not in BODY]),
)
def test_a_real_prompt_is_kept(read, caplog, lines):
    assert read([HEADER, *lines]) == [{"prompt": prompt, "answer": str(answer)} for prompt, answer in lines]
    assert not caplog.text


def test_rules_are_left_out(read, caplog):
    assert read([HEADER, ["------", "---"], *BODY, ["* * *"]]) == CLEAN
    assert "6: leaving out the rule" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        '# Sums\n\n| Prompt | Answer |\n|:---|--:|\n| "Add" 2, 2 |      4 |\n| a \\| b | |\n| **Total** | **4** |\n',
        'prompt | answer\n- | -\n"Add" 2, 2 | 4\na \\| b | |\n',
        '```md\n|prompt|answer|\n|---|---|\n|"Add" 2, 2|4|\n|a \\| b||\n```\n',
    ],
)
def test_a_markdown_table(tmp_path, text):
    (tmp_path / "a.md").write_text(text)
    assert rows_in(tmp_path / "a.md") == [{"prompt": '"Add" 2, 2', "answer": "4"}, {"prompt": "a | b", "answer": ""}]


def test_a_workbooks_cells_become_text(tmp_path):
    cells = {
        "2": 2.0,
        "0.3": 0.1 + 0.2,
        "0.00001": 1e-5,
        "1234567890123456": 1234567890123456,
        "007": "007",
        "TRUE": True,
        "2024-01-02": datetime.date(2024, 1, 2),
        "2024-01-02 03:04:05": datetime.datetime(2024, 1, 2, 3, 4, 5),
        "03:04:00": datetime.time(3, 4),
        "30:00:05": datetime.timedelta(hours=30, seconds=5),
        "two\nlines": "two\nlines",
        "": None,
    }
    lines = [[], [None, *HEADER], *([None, "q", value] for value in cells.values())]
    assert rows_in(workbook(tmp_path / "a.xlsx", Sheet1=lines)) == [{"prompt": "q", "answer": text} for text in cells]


def test_sheets_with_prompts_are_joined_and_the_others_are_named(tmp_path, caplog):
    sheets = {"Notes": [["Made by Ann"]], "May": [HEADER, *BODY[:2]], "Old": [HEADER, *BODY], "June": [HEADER, BODY[2]]}
    path = workbook(tmp_path / "a.xlsx", hidden=["Old"], Empty=[], **sheets)
    assert rows_in(path) == CLEAN
    assert "Old: the sheet is hidden" in caplog.text
    assert "Notes: the sheet has no prompt column" in caplog.text
    assert rows_in(path, subset="June") == CLEAN[2:]


def test_sheets_may_be_splits(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Train=[HEADER, *BODY[:2]], Test=[HEADER, BODY[2]])
    assert rows_in(path) == rows_in(tmp_path) == CLEAN[:2]
    assert rows_in(path, EVAL_SPLITS) == rows_in(path, split="test") == rows_in(tmp_path, EVAL_SPLITS) == CLEAN[2:]


def test_a_workbook_that_cannot_be_read_is_explained(tmp_path):
    notes = [["column", "meaning"], ["prompt", "what is asked"], ["answer", "what is right"]]
    path = workbook(tmp_path / "a.xlsx", Rows=[HEADER, *BODY, [None, 1]], Notes=notes)
    for keys, message in [
        ({}, "'Rows' and 'Notes' have different columns. Choose one with `subset`"),
        ({"subset": "rows"}, "Did you mean 'Rows'"),
        ({"subset": "Rows"}, "sheet 'Rows', row 5: the prompt is empty"),
        ({"encoding": "cp1250"}, "encoding has no effect"),
    ]:
        with pytest.raises(InputError, match=message):
            rows_in(path, **keys)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="as a workbook"):
        rows_in(path)


def test_a_folders_workbooks_are_read_but_not_their_locks_or_exported_ones(tmp_path, caplog):
    workbook(tmp_path / "a.xlsx", Sheet1=[HEADER, *BODY[:2]])
    (tmp_path / "~$a.xlsx").write_bytes(b"\x03Ann")
    workbook(tmp_path / "b.xlsx", Sheet1=[HEADER, BODY[2]])
    (tmp_path / "b.csv").write_text("prompt,answer\nDouble 600,1200\n")
    assert rows_in(tmp_path) == CLEAN
    assert [record.getMessage().partition("not reading ")[2] for record in caplog.records] == [
        "b.xlsx: b.csv has the same name, and is taken to be its export."
    ]
