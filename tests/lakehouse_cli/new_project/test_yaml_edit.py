"""An entry is added to a project file in whatever style that is written."""

import pytest
from ruamel.yaml import YAML

from lakehouse_cli.project.yaml_edit import append
from lakehouse_kit import ConnectorError

ITEM = {"name": "new", "config": {"texts": ["1e3", "089", "no", "@daily", "a: #é"], "port": 1}}
OLD = [{"name": "old"}]
STYLES = {
    "indented": ("plugins:\n  extractors:\n    - name: old # a\n\n  # b\n  loaders: []\n", OLD),
    "indentless": ("plugins:\n  extractors:\n  - name: old # a\n# b\njobs: []\n", OLD),
    "flow": ("plugins: {extractors: [{name: old}, # a\n  ]} # b\n", OLD),
    "json": ('{"plugins": {"extractors": []}}', []),
    "empty list": ("plugins:\n  extractors: [] # a\n  # b\n", []),
    "null": ("plugins:\n  extractors: # a\n\n  loaders: [] # b\n", []),
    "no list": ("plugins:\n  loaders: [] # a\n", []),
    "no plugins": ("---\nproject_id: x # a\n...\n", []),
    "block text": ("plugins:\n  extractors:\n  - name: |-\n      old\n\n# b\n", OLD),
    "alias": ("x: &a old\nplugins:\n  extractors:\n  - name: *a\n", OLD),
}
SAVED = {
    "plain": str,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize("style", STYLES)
def test_the_entry_comes_last_and_comments_stay(style, save):
    text, old = SAVED[save](STYLES[style][0]), STYLES[style][1]
    edited = append(text, ("plugins", "extractors"), ITEM)
    assert YAML(typ="safe", pure=True).load(edited)["plugins"]["extractors"] == [*old, ITEM]
    assert [mark for mark in ("# a", "# b") if mark in edited] == [mark for mark in ("# a", "# b") if mark in text]
    assert "\r\n" not in text or "\n" not in edited.replace("\r\n", "")


def test_a_list_that_another_key_shares_is_refused():
    with pytest.raises(ConnectorError, match="without changing other entries"):
        append("jobs: &all\n- name: old\ncopy: *all\n", ("jobs",), ITEM)
