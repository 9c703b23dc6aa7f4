"""Writes values so that Meltano reads them back unchanged, from `meltano.yml` and from `.env`."""

import re
import unicodedata
from functools import partial
from typing import Any

from lakehouse_cli.project.settings import map_strings

#: Stands on both sides of a variable's name in a value, until `for_meltano` writes it.
DELIMITER = "\0"
#: A long run of letters and digits is a key under any name. A GUID's runs are too short.
OPAQUE_KEY = re.compile(r"(?<![\w\0.-])(?=[\w.-]*?[A-Za-z0-9]{16})(?=[\w.-]*?\d)(?=[\w.-]*?[A-Za-z])[\w.-]{20,}")


def placeholder(variable: str) -> str:
    return f"{DELIMITER}{variable}{DELIMITER}"


def for_meltano(value: Any) -> Any:
    """Placeholders become `${NAME}`, and any other `$NAME` is kept from being expanded."""
    escaped = map_strings(value, partial(re.sub, r"\$(?=[A-Z]|\{\w+\})", r"\\$"))
    return map_strings(escaped, partial(re.sub, r"\0(\w+)\0", r"${\1}"))


def variable_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_").upper()


def slug(name: str, default: str = "copy") -> str:
    """Meltano makes variables of names, so they are ASCII, and one is not another with `_` for `-`."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9]+", "-", letters.lower())[:60].strip("-") or default


def dotenv_line(variable: str, value: str) -> str:
    """python-dotenv expands `${` even in single quotes, so that `$` is written as the default of no variable."""
    escaped = re.sub(r"['\\]", r"\\\g<0>", value).replace("${", "${:-$}{")
    return f"{variable}='{escaped}'\n"
