"""Flags made from `Deployment`'s fields, so that a flag and its deploy-file key cannot differ."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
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
        kind, meaning = Deployment.model_fields[name].annotation, _meaning(name)
        add = partial(parser.add_argument, _flag(name), default=SUPPRESS, help=meaning)
        if name == "family_options":
            parser.add_argument(
                "--family-option", action="append", type=_pair, metavar="KEY=VALUE", help=meaning
            )
        elif kind in (bool, bool | None):
            add(action=BooleanOptionalAction)
        elif get_origin(kind) is Literal:
            add(choices=get_args(kind))
        else:
            action = "append" if name in _REPEATED else "store"
            add(action=action, metavar=name.split("_")[-1].upper())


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
