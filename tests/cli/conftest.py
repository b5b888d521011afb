from types import SimpleNamespace

import pytest

from tests.cli.helpers import run_cli
from trunkline.server import launcher


@pytest.fixture
def parse_options(monkeypatch):
    """Return a function that runs `serve` and returns the options that it would start the server with."""
    calls = []
    monkeypatch.setattr(launcher, "serve", lambda engine, server: calls.append((engine, server)))

    def parse_arguments(*arguments):
        result = run_cli("serve", *arguments)
        assert result.exit_code == 0, result.output
        engine, server = calls.pop()
        return SimpleNamespace(engine=engine, server=server)

    return parse_arguments
