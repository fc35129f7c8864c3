"""Runs `omni-duplex bench ...` in the test's own process."""

import argparse
import json

from omni_duplex.bench.cli import add_commands


def parse(*words):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    return parser.parse_args(["bench", *map(str, words)])


def bench(*words):
    """The exit status."""
    arguments = parse(*words)
    return arguments.run(arguments)


def measure(name, url, output, *words):
    """The exit status and the result."""
    status = bench(name, "--url", url, "--output", output, *words)
    return status, json.loads(output.read_bytes())
