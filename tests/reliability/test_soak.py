import pytest

from tests.reliability.soak import soak


@pytest.mark.isolated
def test_a_short_soak(tmp_path):
    soak(None, requests=1000, seconds=300, folder=tmp_path)
