import base64
import datetime
import ipaddress
import json
import re
import ssl
import time
from urllib.parse import parse_qsl

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import pkcs12

from lakehouse_sandbox.server import Reply, serve
from tests.support.apis import Api, Crowd, items, outcome, scripted
from tests.support.programs import json_file


class Issuer:
    """A token endpoint, and an API that takes only its latest token, for `uses` requests."""

    def __init__(self, uses=99, expires_in=3600, refresh_token=None):
        self.uses, self.expires_in, self.refresh_token = uses, expires_in, refresh_token
        self.api, self.forms, self.refused, self.left = Api("page", items(55)), [], 0, 0

    def __call__(self, request):
        if request.path.endswith("/token"):
            return self.issue(dict(parse_qsl(request.body.decode())) | {"basic": request.headers["Authorization"]})
        if request.headers["Authorization"] != f"Bearer s3cr3t-access-{len(self.forms)}" or self.left <= 0:
            self.refused += 1
            return Reply({"you sent": request.headers["Authorization"]}, 401)
        self.left -= 1
        return self.api(request)

    def issue(self, form):
        if form.get("refresh_token") != self.refresh_token:
            return Reply({"error": "invalid_grant", "error_description": f"{form['refresh_token']} is spent"}, 400)
        self.forms.append(form)
        self.left = self.uses
        self.refresh_token = self.refresh_token and f"s3cr3t-refresh-{len(self.forms)}"
        token = {"access_token": f"s3cr3t-access-{len(self.forms)}", "expires_in": self.expires_in}
        return Reply(token | {"token_type": "Bearer", "refresh_token": self.refresh_token})


def oauth(url, **settings):
    usual = {"type": "oauth2_client_credentials", "client_id": "me", "client_secret": "s3cr3t &"}
    return usual | {"token_url": f"{url}/token"} | settings


def test_token_is_renewed_once_on_a_401(tap, host):
    url = host(issuer := Issuer(uses=2))
    auth = oauth(url, scope="a b", token_params={"audience": "shop"})
    assert tap.run(url, issuer.api.stream(), auth=auth).ok().records == items(55)
    form = {"grant_type": "client_credentials", "client_id": "me", "client_secret": "s3cr3t &", "basic": None}
    assert issuer.forms == [form | {"scope": "a b", "audience": "shop"}] * 3

    url = host(issuer := Issuer(uses=0))
    result = tap.run(url, auth=oauth(url, client_auth="basic")).failed("401", "Check auth")
    assert [form["basic"] for form in issuer.forms] == [f"Basic {base64.b64encode(b'me:s3cr3t+%26').decode()}"] * 2
    assert "s3cr3t" not in repr(result)


def test_token_is_renewed_before_it_expires(tap, host):
    url = host(issuer := Issuer(expires_in="0.2"))
    issuer.api.before = lambda *_: time.sleep(0.11)
    assert tap.run(url, issuer.api.stream(), auth=oauth(url)).ok().records == items(55)
    assert (len(issuer.forms), issuer.refused) == (6, 0)


def test_threads_share_one_renewal(tap, host):
    url = host(Crowd(issuer := Issuer(), 4, start=3))  # after the token and page 1, four are sent with the old token
    issuer.api.before = lambda api, _: setattr(issuer, "left", 0) if len(api.requests) == 1 else None
    assert tap.run(url, issuer.api.stream(), auth=oauth(url), max_concurrency=4).ok().records == items(55)
    assert (len(issuer.forms), issuer.refused) == (2, 4)


def test_rotated_refresh_token_outlives_the_run_outside_the_state(tap, host, tmp_path):
    url = host(issuer := Issuer(uses=4, refresh_token="s3cr3t-first"))
    auth = oauth(url, type="oauth2_refresh_token", refresh_token="s3cr3t-first")
    env = {"XDG_STATE_HOME": str(tmp_path / "state"), "LOGLEVEL": "debug"}
    for _ in range(2):
        result = tap.run(url, issuer.api.stream(), auth=auth, env=env, raw_uri=str(tmp_path / "raw")).ok()
        assert result.records == items(55)
        assert "s3cr3t" not in repr([result, [file.read_text() for file in tmp_path.glob("raw/**/*.*")]])
    (file,) = tmp_path.glob("state/*/*.token")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("s3cr3t-refresh-4", 0o600)

    tap.run(url, auth=auth | {"token_folder": str(file / "x")}).failed("cannot keep", "token_folder")
    spent = tap.run(url, auth=auth | {"token_folder": str(tmp_path)}).failed("invalid_grant", "auth.refresh_token")
    assert "s3cr3t" not in repr(spent)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A PEM file with a key and its own certificate for 127.0.0.1, and a server context that uses it."""
    key, now = rsa.generate_private_key(65537, 2048), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, file = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "both.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(secret + signed.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    return str(file), context, key, signed


def test_private_certificate_authority(tap, certificate):
    with serve(scripted(items(2)), tls=certificate[1]) as url:
        tap.run(url).failed("CERTIFICATE_VERIFY_FAILED", "ca_bundle")
        assert tap.run(url, ca_bundle=certificate[0]).ok().records == items(2)


def test_proxy(tap, host):
    proxy, api = scripted(items(2)), host(scripted([]))
    address = host(proxy).replace("//", "//ann:s3cr3t@")
    assert tap.run(api, proxy_url=address).ok().records == items(2)
    assert proxy.requests[0].target == f"{api}/items"
    assert proxy.requests[0].headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'ann:s3cr3t').decode()}"


@pytest.mark.parametrize("proof", ["client_secret", "pem", "pfx"])
def test_entra_service_principal(tap, certificate, tmp_path, proof):
    file, context, key, signed = certificate
    pfx, lock = tmp_path / "both.pfx", serialization.BestAvailableEncryption(b"s3cr3t")
    pfx.write_bytes(pkcs12.serialize_key_and_certificates(None, key, signed, None, lock))
    proofs = {"client_secret": {"client_secret": "s3cr3t"}, "pem": {"certificate_path": file}}
    proofs["pfx"] = {"certificate_path": str(pfx), "certificate_password": "s3cr3t"}
    issuer = Issuer(uses=4)

    def entra(request):
        if request.path == "/shop/v2.0/.well-known/openid-configuration":
            endpoints = {f"{name}_endpoint": f"{url}/shop/oauth2/v2.0/{name}" for name in ("authorization", "token")}
            return Reply(endpoints | {"issuer": f"{url}/shop/v2.0"})
        return issuer(request)

    with serve(entra, tls=context) as url:
        auth = {"type": "entra_service_principal", "tenant_id": "shop", "client_id": "me", "resource": "api://x/"}
        auth |= {"authority_host": url} | proofs[proof]
        if proof == "pfx":
            tap.run(url, auth=auth | {"certificate_password": "wrong"}, ca_bundle=file).failed("certificate_password")
        result = tap.run(url, issuer.api.stream(), auth=auth, ca_bundle=file, env={"LOGLEVEL": "debug"}).ok()
    assert result.records == items(55)
    assert "s3cr3t" not in result.log
    assert [form["scope"] for form in issuer.forms] == ["api://x/.default"] * 2
    if proof == "client_secret":
        assert issuer.forms[0]["client_secret"] == "s3cr3t"
    else:
        audience = f"{url}/shop/oauth2/v2.0/token"
        assert (
            jwt.decode(issuer.forms[0]["client_assertion"], key.public_key(), ["RS256"], audience=audience)["sub"]
            == "me"
        )


def test_azure_cli_user(tap, tmp_path):
    api, az = scripted(items(1)), tmp_path / "az"
    token = json.dumps({"accessToken": "for %s", "expires_on": int(time.time()) + 3600})
    az.write_text(f"#!/bin/sh\nprintf '{token}' \"$*\"\n")
    az.chmod(0o755)
    settings = {"auth": {"type": "azure_cli", "resource": "api://x"}, "env": {"PATH": f"{tmp_path}:/bin"}}
    tap.run(api, **settings).ok()
    assert api.requests[0].headers["Authorization"].startswith("Bearer for account get-access-token")
    assert "--resource api://x" in api.requests[0].headers["Authorization"]
    az.write_text("#!/bin/sh\necho \"Please run 'az login' to setup account.\" >&2; exit 1\n")
    tap.run(api, **settings).failed("az login")


def path_key(key):
    return {"type": "api_key", "location": "path", "key": key}


def test_key_in_the_path_is_sent_and_shown_nowhere(tap, host, tmp_path):
    pages, elsewhere = Api("next_url", items(25)), scripted([])

    def api(request):
        root, name = request.path.split("/")[1:3]
        assert root == "bot12:s3cr3t%2F%3F"
        moved = Reply(status=302, headers={"Location": other + request.path})
        answers = {"lines": Reply([{"of": request.path[-1]}]), "denied": Reply([request.path], 403), "moved": moved}
        return answers.get(name) or pages(request)

    url, other = host(api) + "/bot{api_key}", host(elsewhere)
    streams = [{"name": name} for name in ("items", "denied", "moved")]
    streams.append({"name": "lines", "parent": "items", "path": "lines/{id}"})
    settings = {"streams": streams, "raw_uri": str(tmp_path / "raw"), "env": {"LOGLEVEL": "debug"}}
    live = tap.run(url, auth=path_key("12:s3cr3t/?"), **settings)
    assert "/bot<api_key>/denied answered 403" in outcome(live, "denied")
    assert (outcome(live, "items"), len(outcome(live, "lines"))) == (items(25), 25)
    assert "its path holds the API key" in outcome(live, "moved")
    assert not elsewhere.requests
    assert "s3cr3t" not in repr([live, [file.read_text() for file in tmp_path.glob("raw/**/*.*")]])
    replayed = tap.run(url, auth=path_key("rotated"), replay="latest", **settings)
    assert replayed.records == live.records


def test_rotated_key_in_the_path_keeps_the_table_and_the_bookmark(tap, host, lakehouse, tmp_path):
    url = host(api := scripted([{"id": 1, "at": 5}], [{"id": 2, "at": 6}]))
    stream = {"path": "{api_key}/items", "primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}
    first = tap.run(url, stream, auth=path_key("old-key")).ok()
    lakehouse.load(first.out).ok()
    second = tap.run(url, stream, auth=path_key("new-key"), args=["--state", json_file(tmp_path, first.state)]).ok()
    lakehouse.load(second.out).ok()
    assert (api.requests[-1].path, "since" in api.requests[-1].params) == ("/new-key/items", True)
    assert lakehouse.column("id") == [1, 2]


def test_key_in_the_path_needs_both_its_place_and_its_value(tap, host):
    url = host(api := scripted([]))
    assert "s3cr3t" not in tap.run(f"{url}/s3cr3t", auth=path_key("s3cr3t")).failed("no path has {api_key}").log
    tap.run(url + "/{api_key}").failed("base_url", "location: path")
    assert not api.requests


@pytest.mark.parametrize("port", ["its own", "none"])
def test_http_link_of_an_https_api_is_followed_over_https(tap, host, certificate, tmp_path, port):
    api, proxy = Api("next_url", items(25)), scripted([])

    def behind_a_proxy(request):
        reply = api(request)  # whose links start with http://
        link = reply.body["next"]
        return Reply(reply.body | {"next": link and (link if port == "its own" else re.sub(r":\d+", "", link))})

    # A request in clear would go to this proxy.
    settings = {
        "env": {"http_proxy": host(proxy), "no_proxy": "", "NO_PROXY": "", "https_proxy": "", "HTTPS_PROXY": ""}
    }
    settings |= {"ca_bundle": certificate[0], "raw_uri": str(tmp_path), "auth": {"type": "bearer", "token": "s3cr3t"}}
    with serve(behind_a_proxy, tls=certificate[1]) as url:
        assert tap.run(url, **settings).ok().records == items(25)
    assert ({one.headers["Authorization"] for one in api.requests}, proxy.requests) == ({"Bearer s3cr3t"}, [])
    assert tap.run(url, replay="latest", **settings).ok().records == items(25)


def test_http_link_to_another_port_gets_no_credentials(tap, host, certificate):
    other = scripted({"results": items(1, 3), "next": None})
    with serve(scripted({"results": items(2), "next": f"{host(other)}/items?c=x"}), tls=certificate[1]) as url:
        result = tap.run(url, ca_bundle=certificate[0], auth={"type": "bearer", "token": "s3cr3t"})
    assert result.ok().records == items(3)
    assert other.requests[0].headers["Authorization"] is None


@pytest.mark.parametrize("source", ["setting", "environment"])
def test_echoed_proxy_password_and_cookies_reach_no_error_audit_row_or_raw_page(tap, host, lakehouse, tmp_path, source):
    def echo(request):
        basic = request.headers["Proxy-Authorization"]
        cookies = [pair.partition("=")[2] for pair in request.headers["Cookie"].split("; ")]
        said = [basic, base64.b64decode(basic.split()[1]).decode(), *cookies, "s3cr3t-new", request.target[-22:]]
        return Reply(said, 407, {"Set-Cookie": "next=s3cr3t-new; Path=/"})

    link = "/items;jsessionid=s3cr3t-set?c=2&sig=s3cr3t-signed"
    proxy = scripted(Reply({"results": items(2), "next": link}, headers={"Set-Cookie": "lb=s3cr3t-set"}), echo)
    address = host(proxy).replace("//", "//ann:s3cr3t%40pw@")
    settings = {"proxy_url": address, "headers": {"Cookie": "a=s3cr3t-one; b=s3cr3t-two"}}
    if source == "environment":
        settings = {"env": {"http_proxy": address, "no_proxy": "", "NO_PROXY": ""}}
    result = tap.run(host(scripted([])), raw_uri=str(tmp_path / "raw"), **settings).failed(
        "407", '"Basic ***", "ann:***"'
    )
    lakehouse.load(result.out)
    seen = repr([result, lakehouse.audit(), [file.read_text() for file in tmp_path.glob("raw/**/*.*")]])
    assert "s3cr3t" not in seen
    assert proxy.requests[1].headers["Proxy-Authorization"].split()[1] not in seen


def test_invalid_proxy_in_the_environment_is_not_quoted(tap):
    env = {"http_proxy": "http://ann:s3cr3t#1@127.0.0.1:1", "no_proxy": "", "NO_PROXY": ""}
    assert "s3cr3t" not in repr(tap.run(scripted([]), env=env).failed("HTTP_PROXY", "percent-encode"))
