"""`torchflow batch`: one command on many graphs or queries, over any number of processes."""

from torchflow.cli.batch.jobs import Task
from torchflow.cli.batch.runner import run_batch

__all__ = ["Task", "run_batch"]
