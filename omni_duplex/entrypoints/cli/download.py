"""`omni-duplex download`: fills the Hugging Face cache, so that the other commands work offline."""

from argparse import ArgumentParser, Namespace, _SubParsersAction

from omni_duplex.entrypoints.cli.flags import LOADING_FLAGS, add_flags, add_model, deployment_of
from omni_duplex.models.options import CASCADE


def add_command(commands: "_SubParsersAction[ArgumentParser]") -> None:
    summary = "download a model and its parts without loading them"
    parser = commands.add_parser("download", help=summary, description=summary)
    add_model(parser)
    add_flags(parser, ("stt", "llm", "llm_url", "tts", *LOADING_FLAGS))
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> int:
    from omni_duplex.models import registry  # `doctor` must start without the hub's client

    options = deployment_of(arguments).model_options
    path = registry.download(options)
    print("The cascade's parts are downloaded." if options.model == CASCADE else path)
    return 0
