"""Following a page of the manual as its reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT


def blocks(page, after=""):
    """Returns the language and the text of each fenced block of a page under docs/, from the words `after` on."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"```(\w+)\n(.*?)```", text[text.index(after) :], re.DOTALL)


def save_if_named(text, folder):
    """Saves a block whose first line is a comment with the name of a file."""
    if named := re.match(r"# (\w+\.(?:py|yaml))", text):
        (folder / named[1]).write_text(text, encoding="utf-8")


def follow(page, folder, after=""):
    """Saves the page's files and runs its shell blocks, in order, with this Python. Returns what each block printed."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = []
    for language, text in blocks(page, after):
        save_if_named(text, folder)
        if language == "sh":
            command = ["bash", "-e", "-c", text]
            done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
            print(text, done.stdout)
            done.check_returncode()
            printed.append(done.stdout)
    return printed
