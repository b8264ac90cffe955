import pytest


@pytest.fixture
def client(serve, trained_run):
    return serve(trained_run())
