"""The manual as a site, and the script behind its table of cards."""

import re
import runpy
import subprocess
import sys

import pytest
import torch

from benchmarks import cards
from covey.kernels.quantized import stored_bytes
from covey.model.adapters import Lora
from covey.model.loading import ModelSpec
from covey.model.weights import Weights, WeightsConfig
from tests.helpers import ROOT, tiny

SMALL = cards.qwen3(layers=4, width=64, heads=8, mlp=128, vocab_size=len(tiny.VOCABULARY), head_dim=16)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder], cwd=ROOT, check=True)
    return folder


def test_the_commands_page_has_each_command_and_flag_that_help_shows(covey):
    page = runpy.run_path(str(ROOT / "docs/hooks.py"))["describe_commands"]()
    sections = dict(re.findall(r"^#+ covey (.*)\n((?:(?!#).*\n?)*)", page, re.MULTILINE))
    listed = re.findall(r"^  (\w+) ", covey("--help")[1].partition("Commands:")[2], re.MULTILINE)
    assert {*listed, "swift rlhf", "swift rollout"} == sections.keys()
    for command, section in sections.items():
        flags = set(re.findall(r"--[\w-]*\w", covey(*command.split(), "--help")[1])) - {"--help"}
        assert [flag for flag in flags if flag not in section] == [], command


@pytest.mark.slow
def test_the_site_has_the_repository_s_linked_files(site):
    assert 'href="repository/examples/reversal.html"' in (site / "learning.html").read_text(encoding="utf-8")
    assert "make_rows" in (site / "repository/examples/reversal.html").read_text(encoding="utf-8")
    assert 'href="../architecture.html"' in (site / "repository/CONTRIBUTING.html").read_text(encoding="utf-8")
    notebook = "examples/notebook/free_gpu.ipynb"
    assert (site / "repository" / notebook).read_bytes() == (ROOT / notebook).read_bytes()


@pytest.mark.slow
def test_the_site_loads_nothing_from_other_hosts(site):
    loaded = re.compile(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="([^"]*)"')
    addresses = {each for page in site.rglob("*.html") for each in loaded.findall(page.read_text(encoding="utf-8"))}
    assert "site.css" in addresses
    assert [each for each in addresses if "//" in each] == []


@pytest.mark.parametrize("method", cards.METHODS)
def test_the_table_of_cards_counts_the_bytes_of_the_weights_that_a_run_loads(tmp_path, method):
    keys, shape = cards.METHODS[method], SMALL.copy()
    spec = ModelSpec.resolve(tiny.save(tmp_path, shape.pop("model_type"), **shape))
    lora = Lora(keys["lora"]) if "lora" in keys else None
    loaded = Weights(spec, WeightsConfig(tiny.CPU, torch.bfloat16, lora, keys.get("quantize"))).model
    counted = cards.build_runner(SMALL, method, (0, 0)).model
    assert sum(map(stored_bytes, counted.parameters())) == sum(map(stored_bytes, loaded.parameters()))


def test_the_table_of_cards_extends_two_layers_to_what_the_whole_model_measures():
    shape = SMALL.copy()
    whole = tiny.runner(tiny.model(shape.pop("model_type"), **shape))
    activations, cache = cards.measure_token(SMALL, is_adapted=False)
    assert 2 * activations == pytest.approx(whole.activation_bytes_per_token(), rel=0.01)
    assert 2 * cache == whole.measure_cache()[0]


@pytest.mark.slow
def test_the_table_of_cards_is_what_the_script_computes():
    printed = subprocess.run([sys.executable, "-m", "benchmarks.cards"], cwd=ROOT, check=True, capture_output=True)
    assert printed.stdout.decode() in (ROOT / "docs/gpu.md").read_text(encoding="utf-8")
