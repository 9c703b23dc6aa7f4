"""Finds the git URL that our packages install from. By name, an index would serve whoever has registered it."""

import json
import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from msgspec import Struct

from lakehouse_kit import ConnectorError

KIT = "plugins/lakehouse-kit"

_SCP = re.compile(r"([\w.-]+@[\w.-]+):(?!//)/?(.+)")  # git@host:owner/name
_URL = re.compile(r"(https?|ssh|git|file)://[\w.~%+@:/-]+", re.ASCII)


class Origin(Struct, frozen=True):
    url: str  # with its @revision, if it has one

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")

    def of(self, folder: str) -> str:
        """What pip and uv take for the package in this folder of the repository."""
        # The pip that comes with Python 3.11 refuses a dependency whose URL has no host.
        return f"git+{self.url.replace('file:///', 'file://localhost/', 1)}#subdirectory={folder}"


def given(text: str) -> Origin:
    """A git URL as people copy it, or the path of a clone."""
    text = text.strip()
    if url := _portable(text):
        return Origin(url)
    if text and (folder := Path(text).expanduser()).is_dir():
        return _of_clone(folder, may_use_remote=False)
    raise ConnectorError("That is no git URL and no folder.", "Give one such as https://HOST/OWNER/NAME.git@v1.")


def installed() -> Origin:
    """Where the running kit came from, at that commit."""
    source = json.loads(distribution("lakehouse-kit").read_text("direct_url.json") or "{}")
    if "vcs_info" in source:
        return given(f"{source['url']}@{source['vcs_info']['commit_id']}")
    if "dir_info" in source:
        return _of_clone(Path(url2pathname(urlsplit(source["url"]).path)), may_use_remote=True)
    raise ConnectorError("The kit was not installed from git, so its URL is unknown.", "Pass it as --kit-url.")


def _of_clone(folder: Path, *, may_use_remote: bool) -> Origin:
    root, commit = _git(folder, "rev-parse", "--show-toplevel"), _git(folder, "rev-parse", "HEAD")
    if not (root and commit and _git(Path(root), "ls-tree", commit, KIT)):
        raise ConnectorError(f"{folder} is not in a git clone of Lakehouse Connectors.", "Give its git URL instead.")
    is_pushed = may_use_remote and _git(folder, "branch", "--remotes", "--contains", commit, "--list", "origin/*")
    remote = _portable(_git(folder, "config", "remote.origin.url")) if is_pushed else None
    return Origin(f"{remote or Path(root).as_uri()}@{commit}")


def _portable(text: str) -> str | None:
    """Return the URL without its password or token, since it goes into published files."""
    text = text.removeprefix("git+").partition("#subdirectory=")[0]
    if short := _SCP.fullmatch(text):
        text = f"ssh://{short[1]}/{short[2]}"
    scheme, _, rest = text.partition("://")
    authority, _, path = rest.partition("/")
    sign_in, _, host = authority.rpartition("@")
    user = f"{sign_in.partition(':')[0]}@" if sign_in and scheme == "ssh" else ""
    url = f"{scheme}://{user}{host}/{path.rstrip('/')}"
    return url if path and _URL.fullmatch(url) else None


def _git(folder: Path, *words: str) -> str:
    try:
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True)
    except OSError:
        raise ConnectorError("git is not installed, and the packages install through it.", "Install git.") from None
    return "" if done.returncode else done.stdout.strip()
