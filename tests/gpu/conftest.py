import os
import shutil
from collections.abc import Iterator

import pytest

from tests.gpu.fake_cuda import FakeGpus, build
from tests.gpu.nccl_rules import UnderNcclRules


@pytest.fixture
def ranks(ranks) -> UnderNcclRules:
    """In this folder the ranks keep NCCL's rules, so any test that is imported here runs under them."""
    return UnderNcclRules(ranks)


@pytest.fixture(scope="session")
def gpus(request, tmp_path_factory) -> Iterator[FakeGpus]:
    compiler = next(filter(None, map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++"))), None)
    if compiler is None:
        pytest.skip("Fake CUDA tensors need a C++ compiler, and there is none on PATH or in CXX.")
    cache = getattr(request.config, "cache", None)
    fakes = FakeGpus(build(compiler, cache.mkdir("fake_cuda") if cache else tmp_path_factory.mktemp("fake_cuda")))
    yield fakes
    fakes.pool.stop()
