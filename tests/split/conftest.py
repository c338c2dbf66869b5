import pytest


@pytest.fixture(scope="module", autouse=True)
def one_thread_a_rank():
    """Or the ranks' idle threads would spin on each other's cores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCTAVO_NUM_THREADS", "1")
        yield
