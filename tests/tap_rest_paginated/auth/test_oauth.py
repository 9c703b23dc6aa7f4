import base64
import time
from urllib.parse import parse_qsl

from lakehouse_sandbox.server import Reply
from tests.support.apis import Api, Crowd, items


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
