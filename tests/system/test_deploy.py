"""The files in deploy/ name only settings, ports and routes that the broker has."""

import json
import re
import subprocess
import sys

import msgspec

from keepwhile.actors.host.settings import Settings
from tests.harness.support import ROOT

FILES = {path.name: path.read_text() for path in (ROOT / "deploy").iterdir()}
EVERYTHING = "\n".join(FILES.values())


def test_every_variable_is_a_setting():
    settings = {field.name.upper() for field in msgspec.structs.fields(Settings)} | {"CONFIG"}
    named = set(re.findall(r"KEEPWHILE_(\w+)", EVERYTHING))
    assert "DATA_DIR" in named and named <= settings


def test_the_ports_are_the_default_ones():
    defaults = msgspec.structs.asdict(Settings())
    ports = {str(port) for name, port in defaults.items() if name.endswith("_port") and port}
    assert set(re.search(r"EXPOSE (.*)", FILES["Dockerfile"])[1].split()) == ports
    assert set(re.findall(r"- 127\.0\.0\.1:\d+:(\d+)", FILES["compose.yaml"])) == ports
    assert set(re.findall(r"containerPort: (\d+)", FILES["kubernetes.yaml"])) == ports


def test_the_probes_are_answered(broker):
    paths = set(re.findall(r"httpGet: \{path: (\S+),", FILES["kubernetes.yaml"]))
    assert {broker.http("GET", path).status for path in paths} == {200}


def test_the_images_health_check_tells_good_from_bad(broker):
    _, flag, script = json.loads(re.search(r"HEALTHCHECK.*\n\s+CMD (.*)", FILES["Dockerfile"])[1])
    script = script.replace("15672", str(broker.http_port))
    assert subprocess.call([sys.executable, flag, script]) == 0
    assert subprocess.call([sys.executable, flag, script.replace("/ready", "/nothing")]) == 1
