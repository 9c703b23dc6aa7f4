import json
import os
import shutil
import signal
import subprocess
from contextlib import chdir, suppress
from unittest import mock

import psutil
import pytest
import yaml
from click.testing import CliRunner

from lakehouse_cli.main import lakehouse as group
from lakehouse_kit.errors import describe
from tests.lakehouse_cli.fixtures import PATIENCE
from tests.support.programs import BIN, PIPES, PROJECT, Lakehouse, Result, finish, wait_for


class Output(Result):
    @property
    def text(self):
        return self.out.decode()

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *words):
        """It exited non-zero, and one error line has all the words."""
        assert self.code != 0 and "Traceback" not in self.log, self.log
        errors = [line for line in self.log.splitlines() if line.startswith("Error: ")]
        assert any(all(word in line for word in words) for line in errors), self.log
        return self


class Project:
    """A Meltano project in a scratch folder, with the real definitions of the plugins."""

    def __init__(self, folder):
        self.folder, self.lakehouse, self.started = folder, Lakehouse(folder), []
        for lock in PROJECT.glob("plugins/*/*.lock"):
            (folder / lock.parent.relative_to(PROJECT)).mkdir(parents=True, exist_ok=True)
            shutil.copy(lock, folder / lock.relative_to(PROJECT))
        self.loader = self._plugin("target-lakehouse", "target-lakehouse-delta", {"uri": "./lakehouse"})
        self.utility = self._plugin("lakehouse", "lakehouse", {})
        self.extractors, self.jobs, self.more = [], [], {}
        self.save()

    @staticmethod
    def _plugin(name, program, config):
        return {"name": name, "variant": "lakehouse", "executable": str(BIN / program), "config": config}

    def save(self):
        plugins = {"extractors": self.extractors, "loaders": [self.loader], "utilities": [self.utility]}
        quiet = {"send_anonymous_usage_stats": False, "cli": {"disable_version_check": True}}
        head = {"project_id": "test", "default_environment": "dev", "environments": [{"name": "dev"}]}
        content = head | quiet | {"plugins": plugins, "jobs": self.jobs} | self.more
        (self.folder / "meltano.yml").write_text(yaml.safe_dump(content))

    def add(self, job, program, config, **extras):
        """An extractor named `tap-<job>`, and its job."""
        if all(plugin["name"] != program for plugin in self.extractors):
            self.extractors.append(self._plugin(program, program, {}))
        self.extractors.append({"name": f"tap-{job}", "inherit_from": program, "config": config, **extras})
        self.jobs.append({"name": job, "tasks": [f"tap-{job} target-lakehouse"]})
        self.save()

    def add_api(self, job, url, stream=None, **config):
        streams = [{"name": job, "path": "items", "primary_keys": ["id"], **(stream or {})}]
        usual = {"base_url": url, "max_retries": 0, "timeout_seconds": PATIENCE, "streams": streams}
        self.add(job, "tap-rest-paginated", usual | config)

    def start(self, *args, **env):
        self.started.append(
            subprocess.Popen([BIN / "lakehouse", *args], **PIPES, cwd=self.folder, env=os.environ | env)
        )
        return self.started[-1]

    def run(self, *args, **env):
        """Through the executable."""
        return Output(**vars(finish(self.start(*args, **env))))

    def call(self, *args, stdin=None, **env):
        """In this process, which saves a second's imports."""
        handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        with chdir(self.folder), mock.patch.dict(os.environ, env):
            result = CliRunner().invoke(group, list(map(str, args)), input=stdin)
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
        is_error = result.exception and not isinstance(result.exception, SystemExit)
        log = result.stderr + (f"Error: {describe(result.exception)}\n" if is_error else "")
        return Output(result.exit_code, result.stdout_bytes, log)

    def status(self, *args):
        return {table["table"]: table for table in self.call("status", "--json", *args).json["tables"]}

    def wait_for_load(self):
        """Until a target has said which streams it is loading."""
        wait_for(lambda: any(self.lakehouse.path.glob("Files/_lakehouse/open_runs/*.json")), "the note", PATIENCE)

    def processes(self, words=""):
        """Those at work in the project's folder, whoever started them, with `words` in their command."""
        return [
            one
            for one in psutil.process_iter(["cwd", "cmdline"])
            if one.info["cwd"] == str(self.folder) and words in " ".join(one.info["cmdline"] or ())
        ]

    def stop_all(self):
        for process in self.started:
            if process.poll() is None:
                for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        one.kill()
            process.communicate()


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.stop_all()
