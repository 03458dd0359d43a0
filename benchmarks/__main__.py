"""`torchflow benchmark` in a checkout, where `--docs` and `--headline` summarize the records."""

import sys

from benchmarks.documentation import format_headline, update_docs
from torchflow import cli

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--docs"]:
            update_docs()
        case ["--headline", *names]:
            print(format_headline(names), end="")
        case arguments:
            sys.exit(cli.main(["benchmark", *arguments]))
