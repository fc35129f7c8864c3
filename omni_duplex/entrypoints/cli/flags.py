"""Flags made from `Deployment`'s fields, so that a flag and its deploy-file key cannot differ."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from omni_duplex.entrypoints.deployment import Deployment, load_deployment
from omni_duplex.entrypoints.limits import Limits


def add_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    """Values stay text until `deployment_of`, and a flag that is not given is absent."""
    parser.add_argument("--deploy-config", type=Path, metavar="FILE", help="a YAML deploy file")
    for name in names:
        field = Deployment.model_fields[name]
        meaning = f"{field.description}" + (f" (default: {field.default})" if field.default else "")
        if field.annotation in (bool, bool | None):
            parser.add_argument(
                _flag(name), action=BooleanOptionalAction, default=SUPPRESS, help=meaning
            )
        else:
            choices = (
                get_args(field.annotation) if get_origin(field.annotation) is Literal else None
            )
            metavar = None if choices else name.split("_")[-1].upper()
            parser.add_argument(
                _flag(name), choices=choices, metavar=metavar, default=SUPPRESS, help=meaning
            )


def add_limit_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("limits")
    for limit in fields(Limits):
        meaning = f"{limit.metadata['help']} (default: {limit.default})"
        group.add_argument(_flag(limit.name), metavar="N", default=SUPPRESS, help=meaning)


def deployment_of(arguments: Namespace) -> Deployment:
    return load_deployment(arguments.deploy_config, vars(arguments))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
