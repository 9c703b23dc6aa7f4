"""Parses numbers into a type that holds every one as written."""

from collections.abc import Iterable
from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc

MAX_DIGITS = 38
NUMBER_PATTERN = r"^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?$"
_DOUBLE_DIGITS = 15  # any number of this many digits comes back from a double unchanged


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def parse(text: pa.Array, preferred: pa.DataType | None) -> pa.Array:
    """As the preferred type if that holds them all, else as a decimal, else as the text itself."""
    if preferred is not None and (array := exactly(text, preferred)) is not None:
        return array
    kind = decimal_for([text])
    return text if kind is None else exactly(text, kind)


def exactly(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """The numbers as `kind`, or None if that would change one."""
    try:
        if pa.types.is_floating(kind):
            return _floats(text, kind)
        scale = kind.scale if pa.types.is_decimal(kind) else 0
        is_short = _longest(text) + scale <= MAX_DIGITS and not _any_exponent(text)
        if is_short and (pa.types.is_decimal(kind) or not pc.any(pc.match_substring(text, ".")).as_py()):
            return text.cast(kind)
        # Arrow's parser can wrap round past 38 digits, so long numbers are measured first.
        short = _without_trailing_zeros(without_exponents(text))
        fits = _fraction_digits(short) <= scale <= MAX_DIGITS - _whole_digits(short)
        return short.cast(kind) if fits and not _any_exponent(short) else None
    except pa.ArrowInvalid:
        return None


def short_doubles_as(doubles: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """`exactly`, for doubles that were read from numbers of at most 15 digits."""
    decimals = _scaled(doubles, kind) if kind.precision <= _DOUBLE_DIGITS else None
    return exactly(doubles.cast(pa.string()), kind) if decimals is None else decimals


def short_fractions_as_decimals(doubles: pa.Array) -> pa.Array | None:
    """Such doubles as decimals of the least scale, or None if they are all whole numbers."""
    for scale in range(_DOUBLE_DIGITS):
        if (decimals := _scaled(doubles, pa.decimal128(_DOUBLE_DIGITS, scale))) is not None:
            return decimals if scale else None
    return None


def _scaled(doubles: pa.Array, kind: pa.DataType) -> pa.Array | None:
    # Two numbers of 15 digits never share a double, so units that divide to the same double are the same number.
    factor = float(10**kind.scale)
    units = pc.round(pc.multiply(doubles, factor))
    if pc.divide(units, factor).equals(doubles) and (pc.max(pc.abs(units)).as_py() or 0) < 10**kind.precision:
        return units.cast(pa.int64()).cast(pa.decimal128(MAX_DIGITS, 0)).view(kind)
    return None


def decimal_for(texts: Iterable[pa.Array]) -> pa.DataType | None:
    """A decimal type for all these numbers, with the scale that they were written in where there is room."""
    whole = needed = written = 0
    for text in texts:
        plain = without_exponents(text)
        if _longest(pc.ascii_ltrim(plain, "-.0123456789")):
            return None
        whole, written = max(whole, _whole_digits(plain)), max(written, _fraction_digits(plain))
        needed = max(needed, _fraction_digits(pc.ascii_rtrim(plain, "0")))
    if whole + needed > MAX_DIGITS:
        return None
    return pa.decimal128(MAX_DIGITS, min(written, MAX_DIGITS - whole))


def without_exponents(text: pa.Array) -> pa.Array:
    """`1e3` as `1000`. Numbers far outside any decimal type keep their exponent."""
    if not _any_exponent(text):
        return text
    chosen = pc.fill_null(pc.match_substring_regex(text, "[eE]"), False)
    plain = [_written_out(number) for number in text.filter(chosen).to_pylist()]
    return pc.replace_with_mask(text, chosen, pa.array(plain, text.type))


def _written_out(number: str) -> str:
    value = _decimal(number)
    return format(value, "f") if value is not None and abs(value.adjusted()) <= MAX_DIGITS else number


def _decimal(number: str) -> Decimal | None:
    try:
        return Decimal(number)
    except InvalidOperation:  # an exponent of 19 digits or more
        return None


def _floats(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    floats = text.cast(kind)
    if kind == pa.float64() and _longest(text) <= _DOUBLE_DIGITS and not _any_exponent(text):
        return floats
    back = floats.cast(pa.string())
    doubtful = pc.not_equal(back, text)
    if kind == pa.float64():
        long = pc.greater(pc.binary_length(text), _DOUBLE_DIGITS)
        doubtful = pc.and_(doubtful, pc.or_(long, pc.match_substring_regex(text, "[eE]")))
    pairs = zip(text.filter(doubtful).to_pylist(), back.filter(doubtful).to_pylist(), strict=True)
    return floats if all(_decimal(written) == Decimal(held) or held == "nan" for written, held in pairs) else None


def _any_exponent(text: pa.Array) -> bool:
    data = text.buffers()[2]  # may reach beyond a slice, which only costs the slower path
    content = data.to_pybytes() if data else b""
    return b"e" in content or b"E" in content


def _longest(text: pa.Array) -> int:
    return pc.max(pc.binary_length(text)).as_py() or 0


def _whole_digits(plain: pa.Array) -> int:
    """The most digits before the point, leading zeros aside."""
    digits = pc.ascii_ltrim(plain, "-0")
    from_point = pc.ascii_ltrim(digits, "0123456789")
    return pc.max(pc.subtract(pc.binary_length(digits), pc.binary_length(from_point))).as_py() or 0


def _fraction_digits(plain: pa.Array) -> int:
    """The most digits after the point."""
    return max(0, _longest(pc.ascii_ltrim(plain, "-0123456789")) - 1)


def _without_trailing_zeros(plain: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(plain, r"(\.[0-9]*[1-9])0+$|\.0+$", r"\1", max_replacements=1)
