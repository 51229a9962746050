"""The rules on imports that import-linter's contracts in `pyproject.toml` cannot express."""

from graphlib import TopologicalSorter

import grimp
import pytest


def imports(package):
    """What each module of the package imports from it, also inside functions and for type checking."""
    graph = grimp.build_graph(package, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}


@pytest.mark.parametrize("package", ["covey", "benchmarks", "tests"])
def test_no_modules_import_each_other_in_a_circle(package):
    modules = imports(package) | {"covey": set()}  # it re-exports the public names lazily, and holds the version
    assert set(TopologicalSorter(modules).static_order()) == set(modules)  # a circle raises, and is named


def test_no_module_imports_a_test_file():
    imported = set().union(*imports("tests").values())
    assert "tests.helpers.tiny" in imported
    assert [module for module in imported if module.rpartition(".")[2].startswith("test_")] == []
