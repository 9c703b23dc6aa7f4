"""Where credentials go, and where they must not."""

import base64
import re

import pytest

from lakehouse_sandbox.server import Reply, serve
from tests.support.apis import Api, items, outcome, scripted
from tests.support.programs import json_file


def test_private_certificate_authority(tap, certificate):
    with serve(scripted(items(2)), tls=certificate.context) as url:
        tap.run(url).failed("CERTIFICATE_VERIFY_FAILED", "ca_bundle")
        assert tap.run(url, ca_bundle=certificate.pem).ok().records == items(2)


def test_proxy(tap, host):
    proxy, api = scripted(items(2)), host(scripted([]))
    address = host(proxy).replace("//", "//ann:s3cr3t@")
    assert tap.run(api, proxy_url=address).ok().records == items(2)
    assert proxy.requests[0].target == f"{api}/items"
    assert proxy.requests[0].headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'ann:s3cr3t').decode()}"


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
    settings |= {"ca_bundle": certificate.pem, "raw_uri": str(tmp_path), "auth": {"type": "bearer", "token": "s3cr3t"}}
    with serve(behind_a_proxy, tls=certificate.context) as url:
        assert tap.run(url, **settings).ok().records == items(25)
    assert ({one.headers["Authorization"] for one in api.requests}, proxy.requests) == ({"Bearer s3cr3t"}, [])
    assert tap.run(url, replay="latest", **settings).ok().records == items(25)


def test_http_link_to_another_port_gets_no_credentials(tap, host, certificate):
    other = scripted({"results": items(1, 3), "next": None})
    with serve(scripted({"results": items(2), "next": f"{host(other)}/items?c=x"}), tls=certificate.context) as url:
        result = tap.run(url, ca_bundle=certificate.pem, auth={"type": "bearer", "token": "s3cr3t"})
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
