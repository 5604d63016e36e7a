from collections.abc import Iterator

import pytest

from tests.support.pool import RankPool


@pytest.fixture(scope="session")
def ranks() -> Iterator[RankPool]:
    """Live rank processes, shared by all tests: `ranks.run(world_size, function, *args)`."""
    pool = RankPool()
    yield pool
    pool.stop()
