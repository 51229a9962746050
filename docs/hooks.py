"""MkDocs hooks: the reference of the commands, pages for the repository's linked files, and tables of fields."""

import inspect
import posixpath
import re
from pathlib import Path

import griffe
import typer
from mkdocs.structure.files import File

from covey.cli.main import app

ROOT = Path(__file__).parents[1]
OUTSIDE = "repository"  # the site's folder for files from outside docs/
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")  # the path in a relative Markdown link
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".sh": "sh"}


def on_files(files, config):
    """Adds what the pages link to outside docs/, and what that links to in turn."""
    waiting = [(file, f"docs/{file.src_uri}") for file in files.documentation_pages()]
    while waiting:
        file, source = waiting.pop()
        for link in _LINK.findall(file.content_string):
            target = _resolve(link, source)
            if not (ROOT / target).exists() or _site_path(target) in files.src_uris:
                continue
            added = File.generated(config, _site_path(target), content=_render(target))
            files.append(added)
            if target.endswith(".md"):
                waiting.append((added, target))
    return files


def on_page_markdown(markdown, page, **_):
    """Fills in the commands, and turns links within the repository into links within the site."""
    path = page.file.src_uri
    source = path.removeprefix(f"{OUTSIDE}/") if path.startswith(f"{OUTSIDE}/") else f"docs/{path}"
    if not (ROOT / source).exists():  # a listing of code, which has no links
        return markdown

    def relink(link):
        return posixpath.relpath(_site_path(_resolve(link[0], source)), posixpath.dirname(path) or ".")

    if "<!-- commands -->" in markdown:
        markdown = markdown.replace("<!-- commands -->", describe_commands())
    return _LINK.sub(relink, markdown)


def _resolve(link, source):
    """Returns the path, from the repository's root, of what a link in the file `source` leads to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _site_path(target):
    if target.startswith("docs/") and not target.endswith(".py"):
        return target.removeprefix("docs/")
    return f"{OUTSIDE}/{target}" if target.endswith((".md", ".ipynb")) else f"{OUTSIDE}/{target}.md"


def _render(target):
    """Returns Markdown and notebooks as they are, a file of code as a listing, and a folder as those of its code."""
    path = ROOT / target
    if path.suffix in (".md", ".ipynb"):
        return path.read_text(encoding="utf-8")
    shown = sorted(each for each in path.iterdir() if each.suffix in _LANGUAGES) if path.is_dir() else [path]
    lines = ["---", "search: {exclude: true}", "---", f"# {target}"]
    for file in shown:
        code = file.read_text(encoding="utf-8")
        lines += ["", f'````{_LANGUAGES.get(file.suffix, "text")} title="{file.name}"', code, "````"]
    return "\n".join(lines)


def describe_commands():
    """Returns a section of Markdown for each command, from what its `--help` is made of."""
    root = typer.main.get_command(app)
    return "\n\n".join(_describe_group(typer.Context(root, info_name="covey")))


def _describe_group(parent):
    for name, command in parent.command.commands.items():
        context = typer.Context(command, parent, info_name=name)
        yield f"{'###' if parent.parent else '##'} {context.command_path}"
        yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            if paragraph.startswith("\b"):  # click's mark for lines that are not to be wrapped
                yield f"```text\n{inspect.cleandoc(paragraph[1:])}\n```"
            else:
                yield re.sub(r"(?<![^ ])--\w[\w.-]*\w( [A-Z]+\b)?", r"`\g<0>`", paragraph)
        if records := [record for each in command.params if (record := each.get_help_record(context))]:
            rows = (f"| `{usage}` | {meaning} |" for usage, meaning in records)
            yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])
        if hasattr(command, "commands"):
            yield from _describe_group(context)


class FieldTables(griffe.Extension):
    """Moves a class's fields and properties into one table. A field's description is the comment that ends its line."""

    def on_class_members(self, *, cls, agent, **_):
        rows = []
        for name, member in list(cls.members.items()):
            if isinstance(member, griffe.Attribute) and cls.docstring and not name.startswith("_"):
                comment = agent.code.splitlines()[member.endlineno - 1].partition("  # ")[2]
                meaning = " ".join(member.docstring.value.split()) if member.docstring else comment
                if meaning:
                    rows.append(f"| `{name}` | `{member.annotation}` | {meaning[0].upper()}{meaning[1:].rstrip('.')} |")
                cls.del_member(name)
        if rows:
            cls.docstring.value += "\n".join(["\n", "| Attribute | Type | Meaning |", "|---|---|---|", *rows])
