"""The Kubernetes manifests and the Dockerfile, as far as they can be checked without a cluster or an engine."""

import json
import re
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from finback.bench.presets import PRESETS
from finback.config.parsing import parse_flags
from finback.config.resolution import settle_flags
from finback.config.secret import SECRET_VARIABLE
from finback.entrypoints.command_line import read_command_line
from finback.entrypoints.routes import ROUTES
from finback.nodes.health import PATHS
from finback.tokenizer.health import HEALTH_SECONDS
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=3)

ROOT = Path(__file__).parents[3]
KUBERNETES = "1.33"
ALL_EXPERTS = {"n_routed_experts": 384, "dspark_n_routed_experts": 128}  # of the released V4.1-Flash
RESOURCES = {
    f"{resource['kind']} {resource['metadata']['name']}": resource
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
}
SECRET = {"keys.yaml": "api-key: sk-1"}  # as docs/fleet.md makes it
SERVERS = ("Deployment finback", "StatefulSet finback-nodes", "Deployment finback-prefill", "Deployment finback-decode")


def pod_of(name):
    return RESOURCES[name]["spec"]["template"]


def container_of(name):
    (container,) = pod_of(name)["spec"]["containers"]
    return container


def arguments_of(name):
    """Kubernetes fills in the variables that the container has."""
    values = {variable["name"]: "1" for variable in container_of(name).get("env", ())}
    return [re.sub(r"\$\((\w+)\)", lambda match: values[match[1]], word) for word in container_of(name)["args"]]


def mount_secrets(name, folder):
    """Returns the places in `folder` that stand for the pod's, by the pod's."""
    mounts, places = {mount["name"]: mount["mountPath"] for mount in container_of(name)["volumeMounts"]}, {}
    for volume in pod_of(name)["spec"]["volumes"]:
        for item in volume.get("secret", {}).get("items", ()):
            (folder / item["path"]).write_text(SECRET[item["key"]])
            places[f"{mounts[volume['name']]}/{item['path']}"] = str(folder / item["path"])
    return places


def flags_of(name, folder, *more):
    command, *arguments = arguments_of(name)
    assert command == "serve" and not any("key=" in word for word in arguments)
    for place, stand_in in mount_secrets(name, folder).items():
        arguments = [word.replace(place, stand_in) for word in arguments]
    return parse_flags(read_command_line([*arguments, *more]))


@pytest.mark.parametrize("name", RESOURCES)
def test_the_schema(name):
    kubernetes_validate.validate(RESOURCES[name], KUBERNETES, strict=True)


def test_the_schema_check_finds_a_misspelt_field():
    service = RESOURCES["Service finback"]
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(service | {"spec": {"selectors": {}}}, KUBERNETES, strict=True)


@pytest.mark.parametrize("name", SERVERS)
def test_a_servers_launch_line_fits_its_pod(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["v41-slice"].settings | ALL_EXPERTS))
    flags = flags_of(name, tmp_path, "--model-path", str(tmp_path), "--device", "cuda")
    config = settle_flags(flags)
    container = container_of(name)
    assert config.ranks_per_node == int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert config.nnodes == RESOURCES[name]["spec"]["replicas"] or config.nnodes == 1
    assert container["ports"] == [{"name": "http", "containerPort": config.port}]
    probed = {container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")}
    assert probed <= {path for route in ROUTES if route.access == "open" for path in route.paths} & set(PATHS)
    assert container["livenessProbe"]["timeoutSeconds"] > HEALTH_SECONDS
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod_of(name)["spec"]["terminationGracePeriodSeconds"] > pause + config.shutdown_timeout
    assert flags.api_key == ("sk-1" if config.disaggregation_mode == "null" else None)
    needs_secret = config.nnodes > 1 or config.disaggregation_mode != "null"
    assert needs_secret == any(variable["name"] == SECRET_VARIABLE for variable in container.get("env", ()))


def test_the_router_finds_both_kinds_of_server(tmp_path):
    launcher = pytest.importorskip("sglang_router.launch_router")
    router = launcher.parse_router_args(arguments_of("Deployment finback-router"))
    for mode, selector in (("prefill", router.prefill_selector), ("decode", router.decode_selector)):
        name = f"Deployment finback-{mode}"
        assert selector == pod_of(name)["metadata"]["labels"]
        flags = flags_of(name, tmp_path)
        assert (flags.disaggregation_mode, flags.port) == (mode, router.service_discovery_port)
    announced = pod_of("Deployment finback-prefill")["metadata"]["annotations"][router.bootstrap_port_annotation]
    assert int(announced) == flags_of("Deployment finback-prefill", tmp_path).disaggregation_bootstrap_port


def test_the_dockerfile_names_what_exists():
    text = (ROOT / "Dockerfile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for names in re.findall(r"EXTRAS=(\S+)", text) for name in names.split(",")} <= set(extras)
    assert f"torch=={re.search(r'TORCH=([0-9.]+) .*blackwell', text)[1]}" in extras["blackwell"]
    assert any(line.startswith(re.search(r"sglang-router==\S+", text)[0]) for line in extras["test"])
    copied = [name for names in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for name in names.split()]
    sent = (ROOT / ".dockerignore").read_text().split()
    assert copied and all((ROOT / name).exists() and f"!{name}" in sent for name in copied)


if __name__ == "__main__":
    run_tests(__file__)
