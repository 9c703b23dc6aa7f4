import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit.secrets import is_credential, is_secret, is_secret_in_link, may_be_secret

LONG = "0123456789abcdef"
WORDS = ["api", "key", "token", "next", "pass", "auth", "id", "sig", "session", "sort", "code", "secret", "jwt"]


@pytest.mark.parametrize(
    ("name", "value", "verdicts"),
    [
        ("X-API-Key", "k", "secret link credential maybe"),
        ("sort_key", "name", ""),
        ("shop_key", LONG, "secret link maybe"),
        ("next_token", LONG, "secret maybe"),
        ("JSESSIONID", LONG, "link maybe"),
        ("db_pass", "p", "credential maybe"),
        ("token_url", LONG, "maybe"),
        ("anything", "eyJhbGci.eyJzdWIi.c2ln", "secret link maybe"),
        ("author", LONG, ""),
    ],
)
def test_each_test_has_its_own_strictness(name, value, verdicts):
    found = {
        "secret": is_secret(name, value),
        "link": is_secret_in_link(name, value),
        "credential": is_credential(name),
        "maybe": may_be_secret(name, value),
    }
    assert [test for test, verdict in found.items() if verdict] == verdicts.split()


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=3), st.sampled_from(["", "-", "_"]))
def test_widest_test_covers_the_others(words, separator):
    name = separator.join(words)
    assert may_be_secret(name) >= (is_secret(name, LONG) or is_secret_in_link(name, LONG) or is_credential(name))
