"""What can be checked of the container file and the Kubernetes example without an image or a cluster."""

import json
import re
import tomllib
from pathlib import Path

import yaml

from intarsia.cli import parse_arguments
from intarsia.commands.flags import SOCKET_FLAGS
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)


def test_the_image_gets_files_and_extras_that_exist():
    copied = {path for line in instruction("COPY") for path in line.split()[:-1]}
    let_in = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")}
    assert copied == let_in and all((ROOT / path).exists() for path in copied)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(",".join(re.findall(r"EXTRAS=([\w,]+)", DOCKERFILE)).split(",")) <= extras.keys()


def test_the_pods_command_line_is_valid_and_fits_its_port_volume_and_grace_period():
    _, deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    entrypoint = json.loads(*instruction("ENTRYPOINT"))
    command, options = parse_arguments([*entrypoint[entrypoint.index("intarsia") + 1 :], *container["args"]])
    of_socket = {name: options.pop(name) for name in SOCKET_FLAGS if name in options}
    assert command == "serve" and Settings.take_from(options).public_metrics
    assert EngineConfig.of_server(**options).kv_cache_memory_bytes == 2**30

    assert (of_socket["host"], of_socket.get("port", 8000)) == ("0.0.0.0", container["ports"][0]["containerPort"])
    [mount] = container["volumeMounts"]
    assert f"INTARSIA_CACHE_DIR={mount['mountPath']}/" in instruction("ENV")[0]
    _, seconds_before_sigterm = container["lifecycle"]["preStop"]["exec"]["command"]
    assert int(seconds_before_sigterm) + of_socket["shutdown_timeout"] < pod["terminationGracePeriodSeconds"]
