"""What the command line prints only to a terminal."""

import pytest

from torchflow.cli.terminal import announce_compilation
from torchflow.jit.compilation import compile_inline


@pytest.mark.parametrize("is_terminal", [False, True])
def test_compilation_is_announced_once(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    with announce_compilation():
        assert compile_inline(lambda: 1)() + compile_inline(lambda: 2)() == 3
    assert capsys.readouterr().err.count("Compiling") == is_terminal
