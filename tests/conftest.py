from collections.abc import Iterator

import pytest

from tests.gpu.nccl_rules import UnderNcclRules
from tests.support.pool import RankPool


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--nccl-rules", action="store_true", help="hold the ranks' collectives to NCCL's rules")


@pytest.fixture(scope="session")
def ranks(pytestconfig: pytest.Config) -> Iterator[RankPool | UnderNcclRules]:
    """Live rank processes, shared by all tests: `ranks.run(world_size, function, *args)`."""
    pool = RankPool()
    yield UnderNcclRules(pool) if pytestconfig.getoption("nccl_rules") else pool
    pool.stop()
