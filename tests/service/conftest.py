from contextlib import ExitStack

import pytest
from peers import Service, Storescp


@pytest.fixture
def register_node():
    """Return a function that registers a node to be killed at the end of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def create_destination(register_node, tmp_path):
    """Return a function that creates a storescp, which does not listen until its `start` method is called."""
    return lambda name, *options: register_node(Storescp(tmp_path / f"at-{name}", *options, title=name.upper()))


@pytest.fixture
def start_service(register_node, tmp_path, stub_model):
    """Return a function that starts the service, with the stub model unless `bundled` is true."""

    def start_process(*options, bundled=False, **settings):
        return register_node(
            Service(tmp_path, *options, *([] if bundled else ["--model", stub_model]), **settings)
        ).start()

    return start_process
