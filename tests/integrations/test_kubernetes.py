"""The manifest against the server that it starts. No cluster is involved."""

from pathlib import Path

import pytest
import yaml

from omni_duplex.entrypoints.deployment import load_deployment

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_manifest_fits_the_servers_port_key_and_drain(monkeypatch):
    pods, service = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    template = pods["spec"]["template"]
    (container,) = template["spec"]["containers"]
    (port,), (variable,) = container["ports"], container["env"]
    monkeypatch.setenv(variable["name"], "the secret")
    deployment = load_deployment(DEPLOY / Path(container["args"][-1]).name)

    assert (deployment.port, deployment.api_key) == (port["containerPort"], "the secret")
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert service["spec"]["ports"][0]["targetPort"] == port["name"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/health", "port": port["name"]}
    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    needed_s = pause_s + deployment.limits.drain_timeout_s + 10
    assert template["spec"]["terminationGracePeriodSeconds"] >= needed_s
