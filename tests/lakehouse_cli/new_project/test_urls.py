"""What a URL becomes, and where its secrets go."""

import io
import json
from pathlib import Path
from urllib.parse import quote

import pytest
from dotenv import dotenv_values
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lakehouse_cli.new_project import urls
from lakehouse_cli.project.variables import dotenv_line
from lakehouse_kit import ConnectorError
from tests.support.programs import PROJECT

KEY = "k3y0123456789abcdefABCDEF"
AWKWARD = st.lists(st.sampled_from([*"a1é$#'\" @/?:=&\\{}", "${HOME}", "$A"]), min_size=2).map("".join)
SEEDED = settings(derandomize=True, deadline=None, max_examples=150)


def saved(url, *changes, **options):
    source = urls.parse(url, Path("/project"), **options)
    definition = json.loads((PROJECT / f"plugins/extractors/{source.taps[0]}--lakehouse.lock").read_text())
    for setting, value in changes:
        source.set(setting, value, definition)
    config, variables = source.split("tap-x", definition)
    config.pop("batch_config", None)
    return source.name, config, {name.removeprefix("TAP_X_"): value for name, value in variables.items()}


@pytest.mark.parametrize(
    ("url", "name", "address", "variables"),
    [
        (" postgres://u:p%40w@db:1/shop\r\n", "shop", "postgres://u@db:1/shop", {"PASSWORD": "p@w"}),
        ("postgresql://me@srv:pw@a:1,b:2/shop", "shop", "postgresql://me%40srv@a:1,b:2/shop", {"PASSWORD": "pw"}),
        ("postgresql:///shop?host=/run&user=a@b", "shop", "postgresql:///shop?host=/run&user=a@b", {}),
        (r"MSSQL://u@db\SALES/Shop?Encrypt=no", "Shop", r"mssql://u@db\SALES/Shop?Encrypt=no", {}),
        ("mysql://u:keyvault://v/n@[::1]:3306", "mysql", "mysql://u@[::1]:3306", {}),
        ("mysql://u@db/shop?password=pw", "shop", None, {"SQLALCHEMY_URL": "mysql://u@db/shop?password=pw"}),
        ("mssql://?odbc_connect=PWD%3Dpw", "mssql", None, {"SQLALCHEMY_URL": "mssql://?odbc_connect=PWD%3Dpw"}),
        ("sqlite:////project/a/$A.db", "$A", r"sqlite:///${MELTANO_PROJECT_ROOT}/a/\$A.db", {}),
        ("sqlite:////elsewhere/shop.db", "shop", "sqlite:////elsewhere/shop.db", {}),
    ],
)
def test_a_databases_secrets_leave_its_url(url, name, address, variables):
    found, config, secrets = saved(url)
    assert (found, config.get("sqlalchemy_url"), secrets) == (name, address, variables)


@SEEDED
@given(AWKWARD, st.sampled_from(["postgresql", "https"]))
@example("12/ab", "postgresql")
@example("a@b?c=d", "postgresql")
def test_a_password_is_taken_whole_or_refused_and_always_if_it_is_escaped(password, scheme):
    def secrets(written):
        return list(saved(f"{scheme}://user:{written}@db.example:5/shop")[2].values())

    assert secrets(quote(password, safe="")) == [password]
    try:
        assert secrets(password) == [password]
    except ConnectorError as error:
        assert "two ways" in str(error) and set(password) & set("@/?#")


@SEEDED
@given(AWKWARD)
def test_dotenv_gives_a_secret_back_unchanged(secret):
    assert dotenv_values(stream=io.StringIO(dotenv_line("A", secret) + "B='b'\n")) == {"A": secret, "B": "b"}


def test_an_endpoint_becomes_a_stream_and_its_first_secret_the_sign_in():
    assert saved("https://api.shop.com/v1/orders.json?a=1&a=2&$top=$TOP&api_key=k+1&sig=s#top") == (
        "shop",
        {
            "base_url": "https://api.shop.com/v1",
            "auth": {"type": "api_key", "location": "query", "name": "api_key"},
            "streams": [
                {
                    "name": "orders",
                    "path": "orders.json",
                    "params": {"a": ["1", "2"], "$top": r"\$TOP", "sig": "${TAP_X_SECRET_SIG}"},
                }
            ],
        },
        {"AUTH_KEY": "k 1", "SECRET_SIG": "s"},
    )


@pytest.mark.parametrize(
    "url",
    [
        f"https://{KEY}@h/items",
        f"https://{KEY}:X@h/items",
        f"https://h/v6/{KEY}/items",
        f"https://h/{KEY}/{KEY}2",
        f"https://h/items?k={KEY}",
        f"https://h/items?token={KEY}&token=2",
        f"https://u:pw@h/items?token={KEY}",
        f"Endpoint=sb://shop.example/;SharedAccessKeyName=a;SharedAccessKey={KEY}",
    ],
)
def test_a_key_goes_only_to_the_variables(url):
    name, config, variables = saved(url)
    assert KEY not in f"{name}{config}" and KEY in str(variables)


def test_an_id_in_the_path_leaves_the_sign_in_to_the_user():
    changes = ("auth.type", "bearer"), ("auth.token", "t0ken"), ("headers.X-Own", "h"), ("pagination.type", "page")
    _, config, variables = saved(f"https://h/sheets/{KEY}", *changes, has_auth=True)
    assert config["streams"] == [{"name": "sheets", "path": KEY, "pagination": {"type": "page"}}]
    assert (config["auth"], variables) == ({"type": "bearer"}, {"AUTH_TOKEN": "t0ken", "SECRET_X_OWN": "h"})


def test_a_column_and_a_key_vault_reference_are_no_secrets():
    changes = ("streams.a-b.replication_key", "last_modified_at"), ("password", "keyvault://v/n")
    assert saved("mysql://u@db/a", *changes)[2] == {}
    hub = {"eventhub_name": "sales", "connection_string": "keyvault://v/n"}
    assert saved("sb://shop.example/sales", ("connection_string", "keyvault://v/n")) == ("sales", hub, {})


@pytest.mark.parametrize(
    "url",
    [
        *("Server=a;Pwd=hush", "mysql://u:hush@db:x/a", "mysql://u:hush%ff@db/a", "mssql://db/a;password=hush"),
        *("https:///hush", "sb://hush", "sqlite://"),
    ],
)
def test_a_refusal_quotes_nothing(url):
    with pytest.raises(ConnectorError) as refusal:
        saved(url)
    assert refusal.value.remedy and "hush" not in str(refusal.value)
