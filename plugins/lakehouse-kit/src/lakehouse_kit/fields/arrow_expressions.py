"""Evaluates a stream map's expression on whole Arrow columns.

Arrow's functions are used only where they give what Python gives: they treat null, overflow and mixed types in other
ways. In any other case this module raises, and the expression is evaluated row by row.
"""

import ast
import hashlib
from dataclasses import dataclass, replace
from decimal import Decimal, getcontext
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from simpleeval import MAX_STRING_LENGTH

from lakehouse_kit.fields.expressions import Expression, Scope, UnsupportedError, optional_lookup
from lakehouse_kit.protocol import arrow_json
from lakehouse_kit.protocol.messages import Record

_TEXT, _INTEGER, _FLOAT, _BOOLEAN = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_ORDERINGS = {ast.Lt: pc.less, ast.LtE: pc.less_equal, ast.Gt: pc.greater, ast.GtE: pc.greater_equal}
_ARITHMETIC = {ast.Add: pc.add_checked, ast.Sub: pc.subtract_checked, ast.Mult: pc.multiply_checked}
_NEGATIONS: dict[type, ast.cmpop] = {ast.NotEq: ast.Eq(), ast.IsNot: ast.Is(), ast.NotIn: ast.In()}
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
# The classes of values that one Arrow array can hold, so that each comes back as the same JSON number or text.
_STORABLE = ({str}, {bool}, {int, float}, {int, Decimal})


@dataclass(frozen=True)
class BatchRows:
    """Some rows of a batch, as a tap's stream map sees them. Subclass it if they stand for other records."""

    batch: pa.RecordBatch
    positions: pa.Array | None = None  # None for all rows

    def __len__(self) -> int:
        return len(self.batch if self.positions is None else self.positions)

    def where(self, passes: pa.Array) -> Self:
        if passes.true_count == len(self):
            return self
        return replace(
            self, positions=pc.indices_nonzero(passes) if self.positions is None else self.positions.filter(passes)
        )

    def unchanged(self, name: str) -> pa.Array:
        return self.batch[name] if self.positions is None else self.batch[name].take(self.positions)

    def column(self, name: str) -> pa.Array:
        """Return a column as it is. Raise unless each of the records has that field."""
        return self.unchanged(name)

    def operand(self, name: str) -> pa.Array:
        """Return a column as an expression sees it: as text, integers, finite floats, decimals or booleans."""
        return checked(arrow_json.as_json_type(self.column(name)))

    def records(self, names: set[str]) -> list[Record]:
        """Return records that have at least those of the fields that exist."""
        columns = {name: self.column(name) for name in names.intersection(self.batch.schema.names)}
        return arrow_json.records(pa.record_batch(columns)) if columns else [{}] * len(self)


def values(expression: Expression, rows: BatchRows) -> pa.Array:
    """Return the expression's value for each row. Raise if it fails on one, or if no Arrow type holds the values."""
    try:
        array = _Evaluator(expression.scope).value(expression.node, rows)
    except Exception:
        array = _as_array(list(map(expression.evaluate, rows.records(expression.fields))))
    return array.view(pa.decimal128(38, array.type.scale)) if pa.types.is_decimal(array.type) else array


def passes(expression: Expression, rows: BatchRows) -> pa.Array:
    """Return whether the expression is true for each row."""
    try:
        return _Evaluator(expression.scope).truth(expression.node, rows)
    except Exception:
        return pa.array(list(map(bool, map(expression.evaluate, rows.records(expression.fields)))), _BOOLEAN)


def checked(array: pa.Array) -> pa.Array:
    """Return the array if this module can compute with its type."""
    kind = array.type
    _require(
        kind in (_TEXT, _INTEGER, _FLOAT, _BOOLEAN, pa.null()) or (pa.types.is_decimal128(kind) and kind.scale >= 0)
    )
    _require(kind != _FLOAT or pc.all(pc.is_finite(array)).as_py() is not False)
    return array


def _as_array(items: list[Any]) -> pa.Array:
    classes = set(map(type, items)) - {type(None)}
    _require(any(classes <= storable for storable in _STORABLE))
    return checked(pa.array(items))


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


@dataclass(frozen=True)
class _Evaluator:
    scope: Scope

    def value(self, node: ast.expr, rows: BatchRows) -> pa.Array:
        if not len(rows):
            return pa.nulls(0)
        if (field := self.scope.field_named_by(node)) is not None:
            return rows.operand(field)
        if (part := Expression(node, self.scope)).is_constant:
            return pa.repeat(_as_array([part.evaluate({})])[0], len(rows))
        match node:
            case ast.Call() if lookup := optional_lookup(node):
                self._constant(lookup[1])  # the default is not needed, but Python evaluates it, and that may fail
                return rows.operand(lookup[0])
            case ast.Compare() | ast.UnaryOp(ast.Not()) | ast.Call(ast.Name("bool"), [_]):
                return self.truth(node, rows)
            case ast.IfExp(test, body, otherwise):
                return self._either(self.truth(test, rows), body, otherwise, rows)
            case ast.BoolOp():
                return self._either(self.truth(node.values[0], rows), *_branches(node), rows)
            case ast.UnaryOp(ast.USub(), operand):
                return _arithmetic(ast.Mult(), self.value(operand, rows), pa.repeat(-1, len(rows)))
            case ast.BinOp(left, operator, right):
                return _arithmetic(operator, self.value(left, rows), self.value(right, rows))
            case ast.Call(ast.Name(function), [argument]):
                return _function(function, self.value(argument, rows))
            case ast.Call(ast.Attribute(owner, method), arguments):
                return _method(method, self.value(owner, rows), list(map(self._constant, arguments)))
            case ast.Subscript(owner, ast.Slice() as bounds):
                return _method("__getitem__", self.value(owner, rows), [self._constant(bounds)])
            case ast.JoinedStr(parts):
                texts = [self.value(one.value if isinstance(one, ast.FormattedValue) else one, rows) for one in parts]
                return _concatenated(*(_function("str", text) for text in texts))
        raise UnsupportedError

    def truth(self, node: ast.expr, rows: BatchRows) -> pa.Array:
        """Return what `bool` makes of each value. It has no nulls."""
        if not len(rows):
            return pa.nulls(0, _BOOLEAN)
        match node:
            case ast.Call(ast.Name("bool"), [operand]):
                return self.truth(operand, rows)
            case ast.UnaryOp(ast.Not(), operand):
                return pc.invert(self.truth(operand, rows))
            case ast.BoolOp(operator, [first, *_]):
                truth, is_and = self.truth(first, rows), isinstance(operator, ast.And)
                is_open = truth if is_and else pc.invert(truth)
                return pc.replace_with_mask(
                    truth, is_open, self.truth(_branches(node)[not is_and], rows.where(is_open))
                )
            case ast.Compare(left, [operator], [right]):
                return self._compared(left, operator, right, rows)
            case ast.Compare(left, [operator, *operators], [middle, *rest]):
                halves = [ast.Compare(left, [operator], [middle]), ast.Compare(middle, operators, rest)]
                return self.truth(ast.BoolOp(ast.And(), [*halves]), rows)
        array = self.value(node, rows)
        return pc.fill_null((pc.binary_length(array) if array.type == _TEXT else array).cast(_BOOLEAN), False)

    def _constant(self, node: ast.expr) -> Any:
        part = Expression(node, self.scope)
        _require(part.is_constant)
        return part.evaluate({})

    def _either(self, test: pa.Array, if_true: ast.expr, if_false: ast.expr, rows: BatchRows) -> pa.Array:
        """Evaluate each branch only on the rows that take it, since it may fail on the others."""
        branches = [(test, if_true), (pc.invert(test), if_false)]
        arrays = [(mask, self.value(node, rows.where(mask))) for mask, node in branches]
        filled = [(mask, array) for mask, array in arrays if array.null_count < len(array)]
        kinds = {array.type for _, array in filled}
        if len(kinds) > 1:  # as in `price or 0`
            (kind,) = filter(pa.types.is_decimal, kinds)
            _require(_INTEGER in kinds)
            filled = [(mask, _as_decimal(array).cast(kind)) for mask, array in filled]
        result = pa.nulls(len(rows), filled[0][1].type if filled else None)
        for mask, array in filled:
            result = pc.replace_with_mask(result, mask, array)
        return result

    def _compared(self, left_node: ast.expr, operator: ast.cmpop, right: ast.expr, rows: BatchRows) -> pa.Array:
        if type(operator) in _NEGATIONS:
            return pc.invert(self._compared(left_node, _NEGATIONS[type(operator)], right, rows))
        left = self.value(left_node, rows)
        match operator, right:
            case ast.Is() | ast.Eq(), ast.Constant(None):
                return left.is_null()
            case ast.Is(), ast.Constant(bool(flag)) if left.type == _BOOLEAN:
                return pc.fill_null(pc.equal(left, flag), False)
            case ast.In(), _ if Expression(right, self.scope).is_constant:
                _require(isinstance(options := self._constant(right), list | tuple | set))
                _require(left.type in (_TEXT, _INTEGER) and (members := _as_array(list(options))).type == left.type)
                return pc.is_in(left, members)
            case ast.In(), _:
                return _method("__contains__", self.value(right, rows), [self._constant(left_node)])
            case ast.Eq(), _:
                one, other = _comparable(left, self.value(right, rows))
                return pc.coalesce(pc.equal(one, other), pc.and_(one.is_null(), other.is_null()))
        one, other = _comparable(left, self.value(right, rows))
        _require(not one.null_count and not other.null_count)
        return _ORDERINGS[type(operator)](one, other)


def _branches(node: ast.BoolOp) -> tuple[ast.expr, ast.expr]:
    """Return what `and` or `or` gives if its first operand is true, and if it is false."""
    first, *rest = node.values
    others = ast.BoolOp(node.op, rest) if rest[1:] else rest[0]
    return (others, first) if isinstance(node.op, ast.And) else (first, others)


def _comparable(one: pa.Array, other: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return both in types that Arrow compares exactly, as Python compares any two numbers."""
    if one.type == other.type:
        return one, other
    if {one.type, other.type} == {_INTEGER, _FLOAT}:
        return one.cast(_FLOAT), other.cast(_FLOAT)  # this raises past 53 bits
    return _exact_decimals(one), _exact_decimals(other)


def _exact_decimals(array: pa.Array) -> pa.Array:
    if array.type != _FLOAT:
        return _as_decimal(array)
    (constant,) = array.unique().to_pylist()
    return pa.repeat(Decimal(constant), len(array))  # 9.99 is a little more than the decimal 9.99


def _as_decimal(array: pa.Array) -> pa.Array:
    """Return integers or decimals with the least precision that holds them, so that Arrow has room for a result."""
    _require(array.type == _INTEGER or pa.types.is_decimal128(array.type))
    scale = getattr(array.type, "scale", 0)
    digits = max(Decimal(end or 0).adjusted() + 1 for end in pc.min_max(array).as_py().values())
    decimals = array.cast(pa.decimal128(19, 0)) if array.type == _INTEGER else array
    return decimals.view(pa.decimal128(max(digits, 1) + scale, scale))


def _arithmetic(operator: ast.operator, one: pa.Array, other: pa.Array) -> pa.Array:
    _require(not one.null_count and not other.null_count)
    kinds = {one.type, other.type}
    if kinds == {_TEXT} and isinstance(operator, ast.Add):
        return _concatenated(one, other)
    if not kinds <= {_INTEGER, _FLOAT}:
        result = _ARITHMETIC[type(operator)](_as_decimal(one), _as_decimal(other))
        _require(result.type.precision <= getcontext().prec)  # Python rounds longer results
        return result
    if isinstance(operator, ast.FloorDiv | ast.Mod):
        _require(kinds == {_INTEGER} and pc.min(one).as_py() >= 0 and pc.min(other).as_py() > 0)
        quotient = pc.divide(one, other)
        return quotient if isinstance(operator, ast.FloorDiv) else pc.subtract(one, pc.multiply(quotient, other))
    if isinstance(operator, ast.Div):
        return checked(pc.divide_checked(one.cast(_FLOAT), other.cast(_FLOAT)))
    return checked(_ARITHMETIC[type(operator)](*_comparable(one, other)))


def _concatenated(*texts: pa.Array) -> pa.Array:
    result = pc.binary_join_element_wise(*texts, "")
    _require(pc.max(pc.binary_length(result)).as_py() <= MAX_STRING_LENGTH)
    return result


def _function(name: str, array: pa.Array) -> pa.Array:
    kind, is_decimal = array.type, pa.types.is_decimal(array.type)
    if name == "str" and kind in (_TEXT, _INTEGER):
        return pc.fill_null(array.cast(_TEXT), "None")
    _require(not array.null_count)
    if name in ("md5", "sha256") and kind == _TEXT:
        distinct, digest = array.cast(pa.binary()).dictionary_encode(), getattr(hashlib, name)
        hashes = [digest(value).hexdigest() for value in distinct.dictionary.to_pylist()]
        return pa.array(hashes, _TEXT).take(distinct.indices)
    _require(is_decimal or kind in (_INTEGER, _FLOAT))
    if name == "float":
        return (array.cast(_TEXT) if is_decimal else array).cast(_FLOAT)  # Arrow's direct cast may be one bit off
    _require(name == "int")
    return (array if kind == _INTEGER else pc.round(array, round_mode="towards_zero")).cast(_INTEGER)


def _method(name: str, text: pa.Array, arguments: list[Any]) -> pa.Array:
    _require(text.type == _TEXT and not text.null_count)
    match name, arguments:
        case "lower" | "upper", [] if pc.all(pc.string_is_ascii(text)).as_py():
            return pc.call_function(f"ascii_{name}", [text])
        case "strip", []:
            return pc.utf8_trim(text, _WHITESPACE)
        case "startswith", [str(start)]:
            return pc.starts_with(text, start)
        case "endswith", [str(end)]:
            return pc.ends_with(text, end)
        case "__contains__", [str(part)] if part:
            return pc.match_substring(text, part)
        case "replace", [str(old), str(new)] if old:
            return pc.replace_substring(text, old, new)
        case "__getitem__", [slice(start=int() | None as start, stop=int() | None as stop, step=None)]:
            return pc.utf8_slice_codeunits(text, start or 0, stop)
    raise UnsupportedError
