import pytest


@pytest.fixture
def acl(monkeypatch):
    """The library, initialised on the CPU."""
    from ascend import client

    with client.session("cpu", monkeypatch) as library:
        yield library
