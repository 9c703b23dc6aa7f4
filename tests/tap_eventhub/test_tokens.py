"""Entra ID tokens, from a stand-in issuer and a stand-in `az`."""

import pytest

from tests.support.entra import SECRET, stand_in_az
from tests.support.programs import wait_for
from tests.tap_eventhub.pipeline import numbered

OUTAGE = "ERROR: The service answered with HTTP 503."


class Az:
    def __init__(self, folder, hub):
        self._folder, self._hub = folder, hub
        (folder / "runs").touch()
        self.settings = {
            "connection_string": f"Endpoint=sb://127.0.0.1:{hub.port};UseDevelopmentEmulator=true;EntityPath=sales",
            "auth": {"type": "azure_cli"},
            "env": stand_in_az(folder, f"printf . >> '{folder}/runs'\n. '{folder}/reply'"),
        }

    @property
    def runs(self):
        return (self._folder / "runs").stat().st_size

    def give(self, token, seconds):
        self._hub.tokens.add(token)
        self._reply(f"""printf '{{"accessToken": "{token}", "expires_on": %d}}' $(($(date +%s) + {seconds}))""")

    def fail(self, message):
        self._reply(f"echo '{message}' >&2; exit 1")

    def _reply(self, script):
        (self._folder / "next").write_text(script)
        (self._folder / "next").replace(self._folder / "reply")


@pytest.fixture
def az(hub, tmp_path):
    return Az(tmp_path, hub)


def test_one_renewal_serves_all_connections_and_a_failed_one_ends_no_follower(hub, pipeline, az):
    def reconnect_and_land(number, runs):
        with hub.lock:
            hub.drop_connections()
            hub.add(number % 2, numbered([number]))
        pipeline.wait_for_ids(range(number + 1))
        assert az.runs == runs

    def skip_minutes(count):
        for _ in range(count):
            running.skip_a_minute()

    az.give("first-t0ken", 590)
    running = pipeline.start(follow=True, poll_seconds=0.2, skips_time=True, **az.settings)
    reconnect_and_land(0, runs=1)
    az.fail("Please run az login")
    skip_minutes(6)
    wait_for(lambda: "Could not renew the token" in running.log(), "the renewal")
    reconnect_and_land(1, runs=2)
    az.give("second-t0ken", 3600)
    skip_minutes(2)
    wait_for(lambda: az.runs == 3, "the next renewal")
    reconnect_and_land(2, runs=3)
    hub.tokens.remove("first-t0ken")
    reconnect_and_land(3, runs=3)
    assert "t0ken" not in running.stop().log


def test_follower_outlasts_an_outage_of_entra_id_in_which_its_token_expires(hub, pipeline, az):
    az.fail(OUTAGE)
    hub.add(0, numbered([0]))
    running = pipeline.start(follow=True, **az.settings)
    wait_for(lambda: "HTTP 503" in running.log(), "the first sign-in to fail")
    az.give("t0ken", 6)
    pipeline.wait_for_ids([0])
    az.fail(OUTAGE)
    wait_for(lambda: not hub.readers, "the token to expire")
    hub.add(0, numbered([1]))
    failures = running.log().count("gave no token")
    wait_for(lambda: running.log().count("gave no token") > failures, "a sign-in to fail")
    az.give("t0ken", 3600)
    pipeline.wait_for_ids([0, 1])
    running.stop()


def test_certificate_signs_in(hub, pipeline, az, entra):
    hub.add(0, numbered([0]))
    hub.tokens.add(f"{SECRET}-access-0")
    result = pipeline.tap(**az.settings | {"auth": entra.auth("pem"), "env": entra.env}).ok()
    assert ([row["id"] for row in result.records], entra.scopes) == ([0], ["https://eventhubs.azure.net/.default"])
