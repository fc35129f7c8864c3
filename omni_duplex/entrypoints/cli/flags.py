"""Flags made from `Deployment`'s fields, so that a flag and its deploy-file key cannot differ."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from omni_duplex.entrypoints.deployment import Deployment, load_deployment
from omni_duplex.entrypoints.limits import Limits

LOADING_FLAGS = ("revision", "load_format", "family_options")  # of every command that takes a model
_REPEATED = ("tts", "api_key", "ice_server")


def add_model(parser: ArgumentParser) -> None:
    meaning = _meaning("model")
    parser.add_argument("model", nargs="?", default=SUPPRESS, metavar="MODEL", help=meaning)


def add_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    """Values stay text until `deployment_of`, and a flag that is not given is absent."""
    parser.add_argument("--deploy-config", type=Path, metavar="FILE", help="a YAML deploy file")
    for name in names:
        field, meaning = Deployment.model_fields[name], _meaning(name)
        metavar: str | None = name.split("_")[-1].upper()
        if name == "family_options":
            parser.add_argument(
                "--family-option", action="append", type=_pair, metavar="KEY=VALUE", help=meaning
            )
        elif name in _REPEATED:
            parser.add_argument(
                _flag(name), action="append", metavar=metavar, default=SUPPRESS, help=meaning
            )
        elif field.annotation in (bool, bool | None):
            parser.add_argument(
                _flag(name), action=BooleanOptionalAction, default=SUPPRESS, help=meaning
            )
        else:
            choices = (
                get_args(field.annotation) if get_origin(field.annotation) is Literal else None
            )
            metavar = None if choices else metavar
            parser.add_argument(
                _flag(name), choices=choices, metavar=metavar, default=SUPPRESS, help=meaning
            )


def add_limit_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("limits")
    for limit in fields(Limits):
        meaning = f"{limit.metadata['help']} (default: {limit.default})"
        group.add_argument(_flag(limit.name), metavar="N", default=SUPPRESS, help=meaning)


def deployment_of(arguments: Namespace) -> Deployment:
    flags = vars(arguments) | {"family_options": dict(arguments.family_option or ())}
    return load_deployment(arguments.deploy_config, flags)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.replace("-", "_"), value


def _meaning(name: str) -> str:
    field = Deployment.model_fields[name]
    return f"{field.description}" + (f" (default: {field.default})" if field.default else "")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
