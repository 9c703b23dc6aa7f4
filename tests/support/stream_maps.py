"""Seeded stream maps, and rows for them, with the values on which Python and Arrow tend to differ."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa

from lakehouse_kit.config.settings import CommonSettings

TEXTS = ["", "a", "ab", "Ab c", " a\x1f\xa0", "ß", "İ", "é😀z", "10", "None", "2026-01-02", "a" * 60_000]
COLUMNS = {
    "i": (pa.int64(), [0, 1, 2, -3, 7, 100, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "j": (pa.int32(), [1, 2, 5, 0, -1]),
    "d": (pa.decimal128(10, 2), list(map(Decimal, ["9.99", "0.10", "-2.50", "3.00", "0.00", "99999999.99"]))),
    "e": (pa.decimal128(38, 9), list(map(Decimal, ["0.100000000", "1E-9", "12345678901234567890123.000000001"]))),
    "f": (pa.float64(), [0.1, 2.0, -1.5, 9.99, 0.0, 2.0**53, 1e308, float("nan")]),
    "s": (pa.string(), TEXTS),
    "u": (pa.string(), TEXTS[1:5]),
    "b": (pa.bool_(), [True, False]),
    "t": (pa.timestamp("us", "UTC"), [datetime(2026, 1, 2, tzinfo=UTC), datetime(1999, 1, 2, 3, 4, 5, 60, UTC)]),
    "day": (pa.date32(), [date(2026, 1, 2), date(1, 1, 1)]),
}
_LEAVES = {
    "number": ["i", "j", "j", "d", "d", "e", "f", "_['i']", "_.get('d')", "0", "1", "2", "-3", "0.1", "9.99", "2.0"],
    "text": ["s", "u", "u", "t", "day", "record['s']", "'a'", "''", "'2026'", "config['salt']", "__stream_name__"],
    "truth": ["b", "s", "i", "d", "f", "True", "b is True", "b is not False", "'s' in _", "'x' not in _"],
}
_ODD_LEAVES = ["None", "self", "missing", "_.get('missing')", "_.get('i', 1 / 0)", "10 ** 30", "[1]", "str", "json"]
_FORMS = {
    "number": [
        *(f"N {operator} N" for operator in ("+", "-", "*", "*", "/", "//", "%")),
        *("-N", "int(N)", "float(N)", "int(T)", "N or 0", "N and N", "N if B else N", "N if B else None", "j ** 2"),
    ],
    "text": [
        *("T + T", "str(N)", "str(T)", "md5(T)", "sha256(T + T)", "md5(str(N))", "T or T", "T if B else T", "T * 2"),
        *("T.lower()", "T.upper()", "T.strip()", "T.title()", "T.replace('a', 'xy')", "T.replace('', '-')"),
        *("T[:2]", "T[1:]", "T[-2:]", "T[1:-1]", "T[-9:-2]", "T[3:1]", "T[::-1]", "T[0]", "f'{u}-{i}'", "f'{d!r}{b}'"),
        *("json.dumps(T)", "datetime.date.fromisoformat(day).isoformat()", "T.split('a')[0]"),
    ],
    "truth": [
        *(f"{kind} {test} {kind}" for kind in "NNT" for test in ("==", "!=", "<", "<=", ">", ">=")),
        *("N < N <= N", "N == T", "N is None", "T is not None", "T == None", "not B", "bool(N)", "B and B and B"),
        *("B or B", "i is not None and i > 1", "s is None or s < 'b'", "T in ('a', 'ab')", "T not in ['a', None]"),
        *("N in (1, 2.0)", "N in {0, 1}", "'a' in T", "T in 'abc'", "T.startswith('a')", "T.endswith('')", "B == B"),
    ],
}
_KINDS = {"N": "number", "T": "text", "B": "truth"}


def expression(random, kind=None, depth=2):
    if kind is None or random.random() < 0.03:
        kind = random.choice(list(_FORMS))
    if not depth or random.random() < 0.25:
        return random.choice(_ODD_LEAVES if random.random() < 0.05 else _LEAVES[kind])
    form = random.choice(_FORMS[kind]).replace("None", "\0")
    parts = (f"({expression(random, _KINDS[one], depth - 1)})" if one in _KINDS else one for one in form)
    return "".join(parts).replace("\0", "None")


def settings(random):
    """A map of the stream `items`."""
    name, other = random.sample(list(COLUMNS), 2)
    parts = [
        {"new": expression(random)},
        {"new": expression(random)},
        {name: expression(random)},
        {"__filter__": expression(random, "truth")},
        {"__filter__": expression(random, "truth")},
        {name: random.choice([None, "__NULL__"])},
        {"renamed": other, other: None},
        {"__else__": None, other: other},
        {"__alias__": "goods"},
    ]
    rule = {key: text for part in random.sample(parts, random.randint(1, 2)) for key, text in part.items()}
    flattening = {"flattening_enabled": random.random() < 0.15, "flattening_max_depth": 1}
    return CommonSettings(stream_maps={"items": rule}, stream_map_config={"salt": "pepper"}, **flattening)


def batch(random):
    """Many batches have no null and no extreme value, or nearly every expression would fail on one."""
    rows, columns = random.randint(1, 5), {}
    for name, (kind, values) in COLUMNS.items():
        choices = [*values[: random.choice([2, 4, len(values)])], *[None] * random.choice([0, 0, 0, 2])]
        columns[name] = pa.array([None, *random.choices(choices, k=rows)], kind)[1:]
    return pa.record_batch(columns)
