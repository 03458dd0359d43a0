"""The `torchflow` command. Nothing here imports torch until a command runs."""

from torchflow.cli.app import main

__all__ = ["main"]
