from lakehouse_kit.config.settings import Settings
from lakehouse_kit.fields.masks import masks
from lakehouse_kit.fields.stream_maps import map_stream
from lakehouse_kit.protocol.receipts import digest

FIELDS = {name: {"type": ["string", "null"]} for name in ("id", "ssn", "mail", "cost")}


def test_each_mapped_stream_has_the_masks_of_its_own_rule():
    maps = {
        "public": {"__source__": "items", "mail": "mail", "__else__": "__NULL__"},
        "item*": {"mail": "md5(mail)", "price": "cost", "cost": None, "total": "cost * 2"},
    }
    own, copy = map_stream(Settings(stream_maps=maps), "items", {"type": "object", "properties": FIELDS}, ["id"])
    assert list(masks(own, FIELDS, ["ssn"], is_open=False)) == [*map(digest, ["ssn", "mail"])]
    assert list(masks(own, [], [], is_open=True)) == [*map(digest, ["mail", "price", "total"])]
    assert list(masks(copy, FIELDS, [], is_open=False)) == [*map(digest, ["cost", "ssn"])]


def masked(rule):
    (one,) = map_stream(Settings(stream_maps={"items": rule}), "items", {"properties": FIELDS}, ["id"])
    return masks(one, FIELDS, [], is_open=False)


def test_a_field_that_is_only_copied_is_not_masked():
    copies = {"id": "_['id']", "ssn": "self", "mail": 'record.get("mail")', "price": "record['cost']"}
    assert masked(copies | {"__else__": None}) == {}
    assert list(masked({"ssn": "_['ssn'][:2]", "mail": "_['ssn']"})) == [*map(digest, ["ssn", "mail"])]


def test_a_new_expression_for_a_made_key_shows():
    one, other = (masked({"key": f"{hashed}(mail)", "__key_properties__": ["key"]}) for hashed in ("md5", "sha256"))
    assert one[digest("key")] != other[digest("key")]
