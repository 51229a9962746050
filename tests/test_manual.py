"""The manual's snippets, links and generated pages, and every example's run file."""

import ast
import json
import re
import runpy

import jsonschema
import pytest

import covey as library
from covey import parts
from covey.config import runfile, schema, settings
from tests.helpers import ROOT, pages, tiny

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
VALIDATOR = jsonschema.Draft202012Validator(schema.schema())


def snippets(language):
    fence = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    alone = (page for page in PAGES if page.stem != "tutorial")  # the tutorial's build on each other
    found = ((page.stem, text) for page in alone for text in fence.findall(page.read_text(encoding="utf-8")))
    return [pytest.param(text, id=page) for page, text in found]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that snippets say they are."""
    monkeypatch.chdir(tmp_path)
    for (text,) in (each.values for language in ("python", "yaml") for each in snippets(language)):
        pages.save_if_named(text, tmp_path)
    return tmp_path


@pytest.mark.parametrize("text", snippets("yaml"))
def test_yaml_is_a_run_s_settings(folder, monkeypatch, text):
    monkeypatch.setenv("WANDB_MODE", "offline")
    keys = runfile.parse(text, folder, repeats=True)
    VALIDATOR.validate(keys)
    settings.from_mapping({"model": "a/b", "data": "a/b", "rewards": "exact"} | keys, {})


@pytest.mark.parametrize("text", snippets("python"))
def test_python_runs(folder, llama, text):
    small = re.sub(r'"(HuggingFaceTB|Qwen)/[\w.-]+"', repr(llama), text).replace("< 10", "< 2")
    small = small.replace('GRPOConfig("out")', 'GRPOConfig("out", max_steps=1, max_completion_length=4)')
    given = {"covey": library, "rows": [row | {"solution": "$1$"} for row in tiny.ROWS], "__name__": __name__}
    exec(compile(small, "the manual", "exec", dont_inherit=True), made := dict(given))
    assert made.keys() - given.keys() - {"__builtins__"}


def test_the_readme_s_own_task(covey, folder, llama):
    readme = PAGES[0].read_text(encoding="utf-8")
    (folder / "train.jsonl").write_text(snippets("json")[0].values[0])
    for command in re.findall(r"^covey ((?:check|train) run\.yaml[^#]*)", readme, re.MULTILINE):
        assert covey(*command.split(), "--model", llama, "--steps", 1)[0] == 0
    assert tiny.lines(folder / "runs/first/metrics.jsonl")[0]["rewards/right_and_short/std"] > 0


def test_the_tutorial_s_files_make_a_run_whose_model_can_be_used(covey, llama):
    for _, text in pages.blocks("tutorial.md"):
        pages.save_if_named(text, covey.folder)
    runpy.run_path("make_data.py")
    flags = "--model", llama, "--steps", 1, "--eval-data.rows", 2, "--reward-workers", 0, "--keep-checkpoints", 0
    assert covey("train", "run.yaml", "--out", "runs/first", *flags)[0] == 0
    last = tiny.lines(covey.folder / "runs/first/metrics.jsonl")[-1]
    assert {"rewards/right/mean", "eval_rewards/placed/mean"} <= last.keys()
    used = runpy.run_path("use_model.py")
    assert used["output"].shape[1] > used["inputs"]["input_ids"].shape[1]


@pytest.mark.slow
def test_the_tutorial_ends_in_a_model_that_has_learnt(tmp_path):
    *_, compared, reply = pages.follow("tutorial.md", tmp_path, after="## 2. Make the data")  # covey is installed
    before, after = re.search(r"^pass_rate +(\S+) -> (\S+) .* beyond noise", compared, re.MULTILINE).groups()
    assert float(before) < 0.3 < 0.7 < float(after)
    assert reply.startswith("west, ")


def test_the_python_reference_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^::: covey\.(\w+)$", page, re.MULTILINE)) == sorted(library.__all__)


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda file: f"{file.parent.name}/{file.stem}"
)
def test_an_example_loads_and_both_it_and_its_resolved_form_fit_the_schema(file):
    VALIDATOR.validate(runfile.read(file))
    VALIDATOR.validate(json.loads(json.dumps(parts.dump(settings.load(file, {}), settings.Run))))


@pytest.mark.parametrize(
    "keys",
    [
        {"stpes": 1},
        {"steps": 0},
        {"lora": {"rnk": 4}},
        {"optimizer": {"name": "sgd", "l": 1}},
        {"objective": {"term": "clippd"}},
        {"objective": {"term": {"use": "sapo", "epsilon_high": 1}}},
    ],
)
def test_the_schema_finds_mistakes(keys):
    assert not VALIDATOR.is_valid(keys)


def test_the_reference_is_up_to_date_and_the_settings_page_explains_each_top_level_key():
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == schema.reference()
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert [key for key in schema.schema()["properties"] if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_architecture_page_names_only_files_classes_and_methods_that_exist():
    page, source = (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), ROOT / "src/covey"
    nodes = (node for file in source.rglob("*.py") for node in ast.parse(file.read_bytes()).body)
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    defined = {each.name for each in classes}
    defined |= {f"{each.name}.{getattr(member, 'name', '')}" for each in classes for member in each.body}
    files, names = re.findall(r"`([\w/]+\.py)`", page), re.findall(r"`([A-Z][a-z]\w+(?:\.\w+)?)`", page)
    assert files
    assert names
    assert [file for file in files if not (source / file).exists()] == []
    assert [name for name in names if name not in defined] == []
