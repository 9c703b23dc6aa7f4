"""Compiles a stream map's expression into nested functions, so that its syntax tree is not walked for each record.

The functions use the operators of the SDK's own evaluator, and no text is ever run as Python. A compiled expression
either returns what the SDK would return, or raises. In that case the SDK evaluates it again, and decides.
"""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from types import ModuleType
from typing import Any

import simpleeval

from lakehouse_kit.protocol.messages import Record

Function = Callable[[Record], Any]

_RECORD_NAMES = ("_", "record")
_MODULE_NAMES = ("datetime", "json")  # a field of the same name hides the module
_COLLECTIONS: dict[type, type] = {ast.List: list, ast.Tuple: tuple, ast.Set: set}
# A block may be evaluated twice, so an expression that can change its record is left to the SDK.
_MUTATING_METHODS = {*dir(dict), *dir(list), *dir(set)} - {"count", "get", "index", "items", "keys", "values"}
_REFUSED_ATTRIBUTES = {*simpleeval.DISALLOW_METHODS, *_MUTATING_METHODS}


class UnsupportedError(Exception):
    """This way of running a stream map cannot handle the expression or the rows, so a slower one has to."""


@dataclass(frozen=True)
class Scope:
    """What the names in an expression stand for, apart from the record's fields."""

    constants: Mapping[str, Any]
    functions: Mapping[str, Any]
    operators: Mapping[type, Callable[..., Any]]
    own_field: str | None = None  # the field that `self` names

    def field_named_by(self, node: ast.expr) -> str | None:
        """Return the field if the node is `name`, `self` or `_['name']`, which all fail on a record without it."""
        match node:
            case ast.Name("self") if self.own_field:
                return self.own_field
            case ast.Name(name) if name not in (*self.constants, *_RECORD_NAMES, *_MODULE_NAMES):
                return name
            case ast.Subscript(ast.Name(record), ast.Constant(str(name))) if record in _RECORD_NAMES:
                return name
        return None


class Expression:
    """One expression, or a part of one. Creating it raises `UnsupportedError` for syntax that is left to the SDK."""

    def __init__(self, node: ast.expr, scope: Scope) -> None:
        self.node, self.scope = node, scope
        #: The only fields that it reads.
        self.fields = set[str]()
        #: Whether it has the same value for every record.
        self.is_constant = True
        self.evaluate = self._compile(node)

    @classmethod
    def parse(cls, text: str, scope: Scope) -> "Expression":
        statement = ast.parse(text).body[0]
        if not isinstance(statement, ast.Expr):
            raise UnsupportedError
        return cls(statement.value, scope)

    def _compile(self, node: ast.expr) -> Function:
        scope = self.scope
        if (field := scope.field_named_by(node)) is not None:
            return itemgetter(self._reads(field))
        match node:
            case ast.Constant(value) if len(str(value)) <= simpleeval.MAX_STRING_LENGTH:
                return lambda _: value
            case ast.Name(name) if name in scope.constants:
                constant = scope.constants[name]
                return lambda _: constant
            case ast.Name(name) if name in _MODULE_NAMES:
                module = scope.functions[self._reads(name)]
                return lambda record: record.get(name, module)
            case ast.Call() if lookup := optional_lookup(node):
                name, default = self._reads(lookup[0]), self._compile(lookup[1])
                return lambda record: record.get(name, default(record))
            case ast.Compare(ast.Constant(str(name)), [ast.In() | ast.NotIn() as test], [ast.Name("_" | "record")]):
                self._reads(name)
                return lambda record: (name in record) is isinstance(test, ast.In)
            case ast.UnaryOp(operator, operand):
                return self._call(self._operator(operator), operand)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._call(self._operator(operator), left, right)
            case ast.Compare(left, operators, operands):
                return _chain(list(map(self._operator, operators)), list(map(self._compile, [left, *operands])))
            case ast.BoolOp(operator, [first, *rest]):
                one, other = map(self._compile, (first, ast.BoolOp(operator, rest) if rest[1:] else rest[0]))
                if isinstance(operator, ast.And):
                    return lambda record: one(record) and other(record)
                return lambda record: one(record) or other(record)
            case ast.IfExp(test, body, otherwise):
                condition, one, other = map(self._compile, (test, body, otherwise))
                return lambda record: one(record) if condition(record) else other(record)
            case ast.Subscript(container, key):
                return self._call(lambda items, at: items[at], container, key)
            case ast.Slice(lower, upper, step):
                return self._call(slice, *(bound or ast.Constant(None) for bound in (lower, upper, step)))
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                collection = _COLLECTIONS[type(node)]
                return self._call(lambda *values: collection(values), *items)
            case ast.JoinedStr(parts):
                return self._call(_joined, *parts)
            case ast.FormattedValue(inner, _, None):
                return self._compile(inner)
            case ast.Attribute(owner, name) if _is_allowed(name):
                return self._call(_attribute, owner, ast.Constant(name))
            case ast.Call(ast.Name(name), arguments, []) if name in scope.functions:
                self.is_constant &= name not in ("rand", "randint")
                return self._call(scope.functions[name], *arguments)
            case ast.Call(ast.Attribute() as method, arguments, []):
                return self._call(lambda function, *values: function(*values), method, *arguments)
        raise UnsupportedError

    def _reads(self, field: str) -> str:
        self.fields.add(field)
        self.is_constant = False
        return field

    def _operator(self, node: ast.AST) -> Callable[..., Any]:
        if type(node) not in self.scope.operators:
            raise UnsupportedError
        return self.scope.operators[type(node)]

    def _call(self, function: Callable[..., Any], *nodes: ast.expr) -> Function:
        match arguments := list(map(self._compile, nodes)):
            case [only]:
                return lambda record: function(only(record))
            case [first, second]:
                return lambda record: function(first(record), second(record))
        return lambda record: function(*[argument(record) for argument in arguments])


def optional_lookup(node: ast.expr) -> tuple[str, ast.expr] | None:
    """Return the field and its default, if the node is `_.get('name')` or `_.get('name', default)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("_" | "record"), "get"), [ast.Constant(str(name)), *rest], []):
            return None if rest[1:] else (name, rest[0] if rest else ast.Constant(None))
    return None


def _chain(operators: list[Callable[..., Any]], operands: list[Function]) -> Function:
    """Compile `a < b < c`, which evaluates each operand once, and stops at the first comparison that fails."""

    def evaluate(record: Record) -> Any:
        left = operands[0](record)
        for operator, operand in zip(operators, operands[1:], strict=True):
            if not (result := operator(left, right := operand(record))):
                break
            left = right
        return result

    return evaluate


def _is_allowed(attribute: str) -> bool:
    return not attribute.startswith(tuple(simpleeval.DISALLOW_PREFIXES)) and attribute not in _REFUSED_ATTRIBUTES


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute, or else an object's field. As in the SDK, it may be no module and no unsafe function."""
    item = getattr(owner, name) if hasattr(owner, name) else owner[name]
    if isinstance(item, ModuleType) or (callable(item) and item in simpleeval.DISALLOW_FUNCTIONS):
        raise UnsupportedError
    return item


def _joined(*values: object) -> str:
    text = "".join(map(str, values))
    if len(text) > simpleeval.MAX_STRING_LENGTH:
        raise UnsupportedError
    return text
