import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from lakehouse_kit.jsonpath import compile_path, find_keyed, finder, getter, is_empty_at, leading_names, path_to

NAMES = st.text("ab'.\\ 0", max_size=2)
JSON = st.recursive(st.none() | NAMES, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=8)
SHOPS = {"data": {"north": [{"id": 1}, {"id": 2}], "south": [{"id": 3}]}}


@given(JSON, st.lists(NAMES | st.integers(-2, 2), max_size=3))
def test_simple_path_finds_what_the_library_does(value, steps):
    path = "$" + "".join(f"[{step}]" if isinstance(step, int) else path_to(step)[1:] for step in steps)
    matches = list(compile_path(path).find(value).values())
    assert (finder(path)(value), getter(path, "absent")(value)) == (matches, next(iter(matches), "absent"))


def test_path_that_can_match_several_values_gives_an_array():
    assert [getter(path)(SHOPS) for path in ("$.data.south[*].id", "$..id", "$.data.*[?@.id > 9]")] == [
        [3],
        [1, 2, 3],
        None,
    ]


def test_keys_that_wildcards_matched_come_with_each_value():
    assert list(find_keyed("$['data'].*[*].id", SHOPS)) == [(("north",), 1), (("north",), 2), (("south",), 3)]
    assert leading_names("$.data.north[*].missing", SHOPS) == ["data", "north"]


@pytest.mark.parametrize(
    ("path", "document", "is_empty"),
    [
        ("$.a[*]", {"a": []}, True),
        ("$.a[*]", {"a": {}}, True),
        ("$.a[*]", {"b": []}, False),
        ("$.a[*]", {}, False),
        ("$.a.b", {"a": {}}, False),
        ("$.a[*].b[*]", {"a": [{"b": []}]}, True),
        ("$.a[*].b", {"a": [{"c": 1}]}, False),
        ("$.a[ ?@.b > 1]", {"a": [{"b": 1}]}, True),
        ("$.a[?@.b > 0].c", {"a": [{"b": 1}]}, False),
    ],
)
def test_empty_result_is_told_from_a_wrong_path(path, document, is_empty):
    assert (finder(path)(document), is_empty_at(path, document, ([], {}))) == ([], is_empty)


@pytest.mark.parametrize("path", ["$.[", "results", "$[?", ""])
def test_invalid_path_is_quoted(path):
    with pytest.raises(ConnectorError, match="is not a JSONPath"):
        finder(path)
