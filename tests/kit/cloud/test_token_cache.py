import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError, TokenCache, TransientSignInError
from lakehouse_kit.cloud import token_cache
from lakehouse_kit.cloud.entra import EntraSignIn
from tests.support.programs import wait_for

OUTAGE = "ERROR: The service answered with HTTP 503."


def cache_of(get_token):
    class StandIn(EntraSignIn, frozen=True):
        def _credential(self, *_, **__):
            return SimpleNamespace(get_token=get_token)

    return TokenCache(StandIn(), "scope")


def clock_at(patch, now):
    clock = SimpleNamespace(now=now, time=lambda: clock.now)
    patch.setattr(token_cache, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("message", "at_first", "after_expiry"),
    [
        ("AADSTS7000215: Invalid client secret provided.", ConnectorError, ConnectorError),
        ("Please run 'az login' to set up an account", ConnectorError, ConnectorError),
        ("Azure CLI not found on path", ConnectorError, TransientSignInError),
        ("ManagedIdentityCredential authentication unavailable", ConnectorError, TransientSignInError),
        ("AADSTS90033: A transient error has occurred.", TransientSignInError, TransientSignInError),
        ("Failed to invoke the Azure CLI", TransientSignInError, TransientSignInError),
        ("Failed to establish a new connection: Name or service not known", TransientSignInError, TransientSignInError),
        (OUTAGE, TransientSignInError, TransientSignInError),
    ],
)
def test_failure_with_no_valid_token_is_final_only_if_it_is_a_refusal(monkeypatch, message, at_first, after_expiry):
    clock = clock_at(monkeypatch, 0)

    def get_token(_):
        if clock.now == 10:
            return AccessToken("unused-t0ken", 20)
        raise ClientAuthenticationError(message)

    cache = cache_of(get_token)
    with pytest.raises(at_first, match=message) as first:
        cache.get_token()
    clock.now = 10
    cache.get_token()
    clock.now = 20
    with pytest.raises(after_expiry, match=message) as later:
        cache.get_token()
    assert (first.type, later.type) == (at_first, after_expiry)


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
    monkeypatch.setattr(token_cache, "_RENEWAL_WAIT_SECONDS", 0)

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
