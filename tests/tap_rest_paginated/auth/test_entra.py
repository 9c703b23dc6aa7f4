import pytest

from lakehouse_sandbox.server import Reply
from tests.support.apis import Api, items, scripted
from tests.support.entra import SECRET, WAYS, stand_in_az


def auth_of(entra, way):
    auth = entra.auth(way)
    return auth | {"type": f"entra_{auth['type']}", "resource": "api://x/"}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_signs_in_and_renews_a_refused_token(tap, entra, way):
    pages = Api("page", items(55))

    def api(request):
        is_valid = request.headers["Authorization"] == f"Bearer {entra.tokens[-1]}"
        return pages(request) if is_valid and len(pages.requests) < 4 * len(entra.tokens) else Reply(status=401)

    env = entra.env | {"LOGLEVEL": "debug", "REQUESTS_CA_BUNDLE": ""}  # so that it is ca_bundle that counts
    result = tap.run(api, pages.stream(), auth=auth_of(entra, way), ca_bundle=entra.certificate.pem, env=env).ok()
    assert result.records == items(55)
    assert SECRET not in result.log
    assert entra.scopes == ["api://x/.default"] * 2


def test_wrong_certificate_password_is_named(tap, entra):
    tap.run(scripted([]), auth=auth_of(entra, "pfx") | {"certificate_password": "wrong"}).failed("certificate_password")


def test_azure_cli_user(tap, tmp_path):
    api, auth = scripted(items(1)), {"type": "azure_cli", "resource": "api://x"}
    env = stand_in_az(tmp_path, """printf '{"accessToken": "for %s", "expires_on": 4000000000}' "$*" """)
    tap.run(api, auth=auth, env=env).ok()
    assert api.requests[0].headers["Authorization"].startswith("Bearer for account get-access-token")
    assert "--resource api://x" in api.requests[0].headers["Authorization"]
    stand_in_az(tmp_path, """echo "Please run 'az login' to setup account." >&2; exit 1""")
    tap.run(api, auth=auth, env=env).failed("az login")


def test_outage_of_entra_id_is_retried(tap, entra):
    entra.failure = Reply({"error": "temporarily_unavailable", "error_description": "Try later"}, 503)
    settings = {"auth": auth_of(entra, "secret"), "ca_bundle": entra.certificate.pem, "backoff_seconds": 0.01}
    tap.run(scripted([]), max_retries=1, **settings).failed("Entra ID gave no token", "after attempt 2")


def test_raw_pages_sign_in_with_a_certificate(tap, entra, remote):
    lakehouse, gateway = remote("adls")
    options = entra.storage_options("pem", lakehouse.storage_options)
    tap.run(scripted(items(1)), raw_uri=lakehouse.uri, raw_storage_options=options, env=entra.env).ok()
    assert (set(gateway.tokens), lakehouse.store.folders("")) == (set(entra.tokens), ["items"])
