"""Every data file in a folder is read, or is named with the reason."""

import subprocess
import sys

import datasets
import pytest

from covey import InputError
from covey.data.rows import Rows
from covey.data.source import Data


def fill(folder, *names):
    """Each file holds one prompt, which is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"prompt\n{name}\n")


def prompts_in(folder, **keys):
    return [row["prompt"] for _, row in Rows(Data(str(folder), **keys))]


@pytest.mark.parametrize("name", ["strength_training.csv", "train_times.csv", "weight training/a.csv"])
def test_the_word_train_in_a_title_hides_no_other_file(tmp_path, caplog, name):
    fill(tmp_path, "extra.csv", name, "README.md", "figures/a.png", ".ipynb_checkpoints/extra.csv")
    assert prompts_in(tmp_path) == prompts_in(tmp_path, split="train") == ["extra.csv", name]
    assert not caplog.text


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        ("train.csv", {"all.csv": "the name gives no split"}),
        ("train-00000-of-00001.csv", {"all.csv": "the name gives no split"}),
        ("sums_train.csv", {"extra.csv": "the name gives no split", "sums_test.csv": "the name says 'test'"}),
        ("sums_train.csv", {"sums_holdout.csv": "the name says 'holdout'"}),
        ("a.csv", {"more.txt": "a folder is read for JSON Lines"}),
        ("a.csv", {"more.jsonl.zst": "a folder is read for JSON Lines"}),
    ],
)
def test_a_file_that_is_not_read_is_named_with_the_reason(tmp_path, caplog, read, unread):
    fill(tmp_path, read, *unread)
    assert prompts_in(tmp_path) == [read]
    for name, reason in unread.items():
        assert f"not reading {name}: {reason}" in caplog.text


def test_a_file_beside_a_saved_dataset_is_named(tmp_path, caplog):
    datasets.Dataset.from_list([{"prompt": "a"}]).save_to_disk(tmp_path)
    fill(tmp_path, "extra.csv")
    assert prompts_in(tmp_path) == ["a"]
    assert "not reading extra.csv: the folder is a saved dataset" in caplog.text


def test_links_are_followed_once_and_a_broken_one_is_refused(tmp_path):
    fill(tmp_path, "data/a.csv", "elsewhere/b.csv")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert prompts_in(tmp_path / "data") == ["data/a.csv", "elsewhere/b.csv"]
    (tmp_path / "data/c.csv").symlink_to(tmp_path / "gone.csv")
    with pytest.raises(InputError, match=r"Cannot read .*c\.csv"):
        prompts_in(tmp_path / "data")


def test_the_command_names_unread_files_once_on_standard_error(tmp_path):
    fill(tmp_path, "train.csv", "extra\x1b[2J.csv")
    command = [sys.executable, "-m", "covey", "data", tmp_path, "--data.split", "train[-1:]"]  # which reads it twice
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == '{"prompt": "train.csv"}\n'
    assert done.stderr.count(f"warning: {tmp_path}: not reading extra\\x1b[2J.csv") == 1
