"""What can be checked of the systemd unit and the Dockerfile without running them."""

import json
import re
import shlex
import shutil
import tomllib

import click

from lakehouse_cli.commands import service
from tests.support.programs import BIN, PROJECT, missing, run


def test_systemd_accepts_the_unit(tmp_path):
    program = shutil.which("systemd-analyze") or missing("systemd")
    unit = (PROJECT / "deploy/lakehouse.service").read_text().replace("/opt/lakehouse-connectors/.venv/bin", str(BIN))
    (tmp_path / "lakehouse.service").write_text(unit)
    result = run([program, "verify", "--man=no", tmp_path / "lakehouse.service"]).ok()
    assert "lakehouse.service" not in result.log


def test_the_image_gets_every_connector_and_starts_the_service_on_its_port():
    lines = (PROJECT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    steps = [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]
    allowed = (PROJECT / ".dockerignore").read_text().split()
    for source in (argument.split()[0] for word, argument in steps if word == "COPY"):
        assert (PROJECT / source).exists() and f"!{source}" in allowed

    (install,) = (shlex.split(argument) for _, argument in steps if argument.startswith("pip install"))
    installed = set()
    for folder, *extras in (re.findall(r"[^\[\],]+", word) for word in install if word.startswith("./")):
        package = tomllib.loads((PROJECT / folder / "pyproject.toml").read_text())["project"]
        assert set(extras) <= set(package.get("optional-dependencies", ()))
        installed.add(package["name"])
    assert installed == {path.parent.name for path in PROJECT.glob("[pt]*/*/pyproject.toml")} - {"lakehouse-sandbox"}

    last = dict(steps)
    *_, program, command, host_option, host = json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])
    options = service.command.make_context(command, [host_option, host], click.Context(service.command)).params
    assert (program, command, options["port"]) == ("lakehouse", "service", int(last["EXPOSE"]))
    assert last["USER"] != "root" and f":{options['port']}/" in last["HEALTHCHECK"]
