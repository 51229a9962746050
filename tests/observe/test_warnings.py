"""How covey's logged warnings reach the user."""

import logging

from covey.observe.console import Console

LOGGER = logging.getLogger("covey.anywhere")
TEXT = "[bold]100%s[/bold] \x1b]0;title\x07"
SHOWN = "warning: [bold]100%s[/bold] \\x1b]0;title\\x07\n"


def test_a_warning_is_shown_once_as_text_by_the_console_or_else_on_standard_error(capsys):
    with Console().showing_warnings():
        LOGGER.warning(TEXT)
    assert capsys.readouterr() == (SHOWN, "")
    LOGGER.warning(TEXT)
    assert capsys.readouterr() == ("", SHOWN)


def test_only_rank_0_shows_warnings(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    LOGGER.warning(TEXT)
    with Console(quiet=True).showing_warnings():
        LOGGER.warning(TEXT)
    assert capsys.readouterr() == ("", "")
