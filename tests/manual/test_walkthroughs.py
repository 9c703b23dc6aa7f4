"""Runs the walkthroughs in docs/walkthroughs/ as a reader would, with the commands and files that each page shows.

A `sh` block is run, and a `text` block after it is what it must print. In a `text counts-vary` block, any number
matches any other. A `yaml` block is saved under the name in its first line.
"""

import re
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from lakehouse_sandbox.api import ORDERS, PRODUCTS
from lakehouse_sandbox.cli import PORTS
from lakehouse_sandbox.sales import SALES
from tests.support.programs import BIN, PROJECT, Lakehouse, missing

END_OF_BLOCK = "END_OF_BLOCK"
SECONDS_PER_BLOCK = 120  # what other tests give one program on a busy machine


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    """Does `make sandbox` on free ports, and gives what to put in place of the pages' ports and password."""
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in PORTS}
    command = [BIN / "lakehouse-sandbox", *(f"--{name}-port={port}" for name, port in ports.items())]
    folder = tmp_path_factory.mktemp("sandbox")
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if "psql" in line)
            password = {":PASSWORD@": re.search(r":\w+@", url).group()}
            yield {str(PORTS[name]): str(ports[name]) for name in PORTS} | password
        finally:
            process.terminate()


@pytest.fixture
def follow(sandbox, tmp_path):
    """Follows a page in a folder that stands for the clone, and returns the lakehouse that it made."""
    (tmp_path / ".venv").symlink_to(BIN.parent)
    (tmp_path / "plugins").symlink_to(PROJECT / "plugins")

    def follow(name, needs=None):
        if needs and not shutil.which(needs):
            missing(needs)
        page = (PROJECT / "docs/walkthroughs" / name).read_text(encoding="utf-8")
        page = re.sub("|".join(sandbox), lambda found: sandbox[found.group()], page)
        start, *blocks = re.findall(r"```(.*)\n((?s:.*?))```", page)
        assert start == ("sh", "make sandbox\n")

        steps, shown = [], {}
        for kind, text in blocks:
            if kind == "sh":
                steps.append(text)
            elif kind == "yaml":
                steps.append(f"printf %s {shlex.quote(text)} > {text.split()[1]}\n")
            else:
                shown[len(steps) - 1] = (kind, text)
        script = f"echo {END_OF_BLOCK}\n".join(steps)  # one shell, so that `cd` and variables carry over
        limit = SECONDS_PER_BLOCK * len(steps)
        shell = subprocess.run(["bash", "-ec", script], cwd=tmp_path, input=b"", capture_output=True, timeout=limit)
        assert shell.returncode == 0, shell.stderr.decode()
        printed = shell.stdout.decode().split(END_OF_BLOCK)

        assert shown
        for number, (kind, text) in shown.items():
            assert words(printed[number], kind) == words(text, kind), printed[number]
        (project,) = tmp_path.glob("output/*")
        return Lakehouse(project)

    return follow


def words(output, kind):
    if kind == "text counts-vary":
        output = re.sub(r"\d[\d,]*", "N", output)
    return [line.split() for line in output.strip().splitlines()]


def test_mirror_a_database(follow):
    lakehouse = follow("mirror-a-database.md", needs="psql")
    cities = [(row["id"], row["city"]) for row in lakehouse.rows("public_customers")]
    assert cities == [(1, "York"), (3, "Lyon"), (4, "Turin"), (5, "Utrecht")]


def test_start_a_project(follow):
    lakehouse = follow("../new-project.md")
    assert len(lakehouse.ids("shop/products")) == PRODUCTS
    assert len(lakehouse.column("sale_id", "sales/sales", by=None)) >= SALES
    assert "sandbox-" not in (lakehouse.path.parent / "meltano.yml").read_text()


def test_load_an_api(follow):
    orders = follow("load-an-api.md", needs="curl").rows("orders")
    assert [order["id"] for order in orders] == list(range(1, ORDERS + 1))
    assert [order["id"] for order in orders if order["status"] == "shipped"] == [7]


def test_land_a_stream(follow):
    lakehouse = follow("land-a-stream.md")
    first, second = (row["rows_transferred"] for row in lakehouse.audit() if row["stream"] == "sales_events")
    assert first >= SALES > second > 0
    assert len(set(lakehouse.column("sale_id", "sales_events", by=None))) == first + second
