"""Entra ID tokens, from a stand-in `az`."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from tap_eventhub import tokens
from tap_eventhub.errors import TransientError
from tests.support.programs import wait_for
from tests.tap_eventhub.pipeline import numbered

OUTAGE = "ERROR: The service answered with HTTP 503."
LOGGER = logging.getLogger(__name__)


class Az:
    def __init__(self, folder, hub):
        self._folder, self._hub = folder, hub
        (folder / "runs").touch()
        (folder / "az").write_text(f"#!/bin/sh\nprintf . >> '{folder}/runs'\n. '{folder}/reply'\n")
        (folder / "az").chmod(0o755)
        self.settings = {
            "connection_string": f"Endpoint=sb://127.0.0.1:{hub.port};UseDevelopmentEmulator=true;EntityPath=sales",
            "auth": {"type": "azure_cli"},
            "env": {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"},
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


def cache_of(get_token):
    return tokens.TokenCache(SimpleNamespace(get_token=get_token), LOGGER)


def clock_at(patch, now):
    clock = SimpleNamespace(now=now, time=lambda: clock.now)
    patch.setattr(tokens, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("message", "at_first", "after_expiry"),
    [
        ("AADSTS7000215: Invalid client secret provided.", ConnectorError, ConnectorError),
        ("Please run 'az login' to set up an account", ConnectorError, ConnectorError),
        ("Azure CLI not found on path", ConnectorError, TransientError),
        ("ManagedIdentityCredential authentication unavailable", ConnectorError, TransientError),
        ("AADSTS90033: A transient error has occurred.", TransientError, TransientError),
        ("Failed to invoke the Azure CLI", TransientError, TransientError),
        ("Failed to establish a new connection: Name or service not known", TransientError, TransientError),
        (OUTAGE, TransientError, TransientError),
    ],
)
def test_failure_with_no_valid_token_is_final_only_if_it_is_a_refusal(monkeypatch, message, at_first, after_expiry):
    clock = clock_at(monkeypatch, 0)

    def get_token(_):
        if clock.now == 10:
            return AccessToken("unused-t0ken", 20)
        raise ClientAuthenticationError(message)

    cache = cache_of(get_token)
    with pytest.raises(at_first, match=message):
        cache.get_token()
    clock.now = 10
    cache.get_token()
    clock.now = 20
    with pytest.raises(after_expiry, match=message):
        cache.get_token()


@given(st.integers(300, 5400), st.integers(5, 60), st.integers(0, 1))
def test_token_is_always_valid_and_costs_a_few_calls_in_its_life(life, step, failures):
    with pytest.MonkeyPatch.context() as patch:
        clock, calls = clock_at(patch, 0), []

        def get_token(_):
            calls.append(clock.now)
            if 1 < len(calls) <= 1 + failures:
                raise ClientAuthenticationError(OUTAGE)
            return AccessToken("unused-t0ken", clock.now + life)

        cache = cache_of(get_token)
        for clock.now in range(0, life + 100, step):
            assert cache.get_token().expires_on > clock.now
        assert len(calls) <= 3 + failures


def test_renewal_that_hangs_holds_up_no_connection_and_runs_once(monkeypatch):
    clock, calls, released = clock_at(monkeypatch, 0), [], threading.Event()
    monkeypatch.setattr(tokens, "_RENEWAL_WAIT_SECONDS", 0)

    def get_token(_):
        calls.append(clock.now)
        assert not clock.now or released.wait(60)
        return AccessToken("unused-t0ken", clock.now + 3600)

    cache = cache_of(get_token)
    cache.get_token()
    clock.now = 3500
    with ThreadPoolExecutor(8) as pool:
        assert {token.expires_on for token in pool.map(cache.get_token, "12345678")} == {3600}
    released.set()
    wait_for(lambda: cache.get_token().expires_on == 7100, "the new token")
    assert calls == [0, 3500]
