"""`omni-duplex serve`"""

import gc
import ipaddress
import logging
import signal
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace, _SubParsersAction
from contextlib import closing

from omni_duplex.entrypoints.cli.flags import add_flags, add_limit_flags, add_model, deployment_of
from omni_duplex.entrypoints.collector import settle_collector
from omni_duplex.entrypoints.deployment import Deployment
from omni_duplex.models import load_model

logger = logging.getLogger(__name__)


def add_command(commands: "_SubParsersAction[ArgumentParser]") -> None:
    summary = "serve a model over the realtime and speech endpoints"
    parser = commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    add_model(parser)
    add_flags(parser, (name for name in Deployment.model_fields if name not in ("model", "limits")))
    add_limit_flags(parser)
    # vllm-omni's commands pass this. It changes nothing, since a checkpoint's code is never run.
    parser.add_argument("--trust-remote-code", action="store_true", help=SUPPRESS)
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> int:
    # Imported here so that the other commands start quickly, and `doctor` with a broken install.
    from omni_duplex.entrypoints.guards import Access
    from omni_duplex.entrypoints.server import Server, answering_not_ready, listen
    from omni_duplex.entrypoints.service import Service
    from omni_duplex.entrypoints.telemetry.logs import configure_logging
    from omni_duplex.entrypoints.telemetry.otlp import exporting

    deployment = deployment_of(arguments)
    configure_logging(deployment.log_level, deployment.log_format)
    # Until the server runs, SIGTERM unwinds the load, which ends the model's child processes.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if sys.platform == "linux":
        import resource

        # The usual 1,024 open files would run out before the limits on sockets do.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with listen(deployment.host, deployment.port) as listener:
        address = ipaddress.ip_address(listener.getsockname()[0])
        if not (address.is_loopback or deployment.api_key):
            logger.warning("Anyone who can reach %s can use this server: set --api-key.", address)
        logger.info("Loading %s", deployment.model)
        with answering_not_ready(listener):
            model = load_model(deployment.model_options)
        with closing(model), exporting():
            access = Access(deployment.api_key, deployment.allowed_origins)
            ice = deployment.ice_options(str(address))
            server = Server(Service(model, deployment.limits, deployment.voices_dir), access, ice)
            server.exits_process = True
            settle_collector()
            server.run([listener])
            gc.unfreeze()  # or native libraries report their objects as leaked at exit
    return 0
