"""A mark for tests that need the compiled CPU kernels."""

import pytest

from covey.kernels.cpu import library

native = pytest.mark.skipif(library.kernels() is None, reason="the kernels are not built here")
