"""The single edits of a statement: first those that add no code, and then those that add a little."""

import ast
import itertools
import re
from collections.abc import Iterator

from .borrowed import Borrowed
from .files import CLOSE, OPEN, Edit
from .statements import ARITHMETIC, Statement, base_of, ends_without_return, expressions_in, is_a_value, method_of

MAX_RETURNED = 4  # gradients that an edit adds to a return
_OPERATORS: dict[type, tuple[str, ...]] = {  # each as it is written, and what it is mistaken for
    ast.Add: ("+", "-", "*"),
    ast.Sub: ("-", "+"),
    ast.Mult: ("*", "/", "+", "@"),
    ast.Div: ("/", "*"),
    ast.MatMult: ("@", "*"),
    ast.FloorDiv: ("//", "%", "/"),
    ast.Mod: ("%", "//"),
    ast.Pow: ("**", "*"),
    ast.BitAnd: ("&", "|"),
    ast.BitOr: ("|", "&"),
    ast.Lt: ("<", "<=", ">", ">="),
    ast.LtE: ("<=", "<", ">", ">="),
    ast.Gt: (">", ">=", "<", "<="),
    ast.GtE: (">=", ">", "<", "<="),
    ast.Eq: ("==", "!="),
    ast.NotEq: ("!=", "=="),
}
_FAMILIES = (  # of functions that are mistaken for each other
    ("sum", "mean"),
    ("sin", "cos"),
    ("sinh", "cosh"),
    ("tanh", "sigmoid"),
    ("exp", "log"),
    ("sqrt", "rsqrt", "square"),
    ("abs", "sign"),
    ("tril", "triu"),
    ("softmax", "log_softmax"),
    ("minimum", "maximum"),
    ("floor", "ceil"),
    ("cumsum", "cumprod"),
    ("zeros_like", "ones_like"),
    ("add", "sub"),
    ("add_", "sub_", "copy_"),
    ("mul", "div"),
    ("mul_", "div_"),
    ("scatter_", "scatter_add_"),
    ("scatter", "scatter_add"),
    ("index_copy_", "index_add_"),
    ("store", "atomic_add"),
    ("repeat", "repeat_interleave"),
    ("T", "mT", "mH"),
    ("real", "imag"),
)
_KEYWORDS = {  # that a call may lack
    **dict.fromkeys(("index_put_", "index_put", "put_"), "accumulate=True"),
    **dict.fromkeys(("sum", "mean", "norm", "amax"), "keepdim=True"),
    "grad": "create_graph=True",
}
_COUNT = re.compile(r"len\((?P<of>[\w.]+)\)|(?P<whole>[\w.]+)\.(?:numel\(\)|size\(-?\d\)|shape\[-?\d\])")
_COUNTS = ("{}.numel()", "{}.shape[0]", "{}.shape[-1]", *(f"{{0}}.numel() // {{0}}.shape[{axis}]" for axis in (1, -1)))


class Edits:
    def __init__(self, statement: Statement, borrowed: Borrowed) -> None:
        self._statement, self._file, self._borrowed = statement, statement.function.file, borrowed
        self._variables = statement.variables()
        self._nodes = [pair for value in statement.values for pair in expressions_in(value)]

    def without_more_code(self) -> Iterator[Edit]:
        yield from self._of_the_statement()
        yield from self._missing_returns()
        for edits_of in (self._other_operators, self._deletions, self._other_orders, self._other_constants):
            for node, _ in self._nodes:
                yield from edits_of(node)
        yield from self._other_variables()

    def with_more_code(self) -> Iterator[Edit]:
        loaded = [(node, parent) for node, parent in self._nodes if is_a_value(node)]
        yield from self._other_writes()
        for edits_of in (self._other_counts, self._small_additions, self._with_borrowed_code, self._with_a_variable):
            for node, parent in loaded:
                yield from edits_of(node, parent)

    def disturbance(self) -> Edit | None:
        """Return an edit that changes what the statement computes, to see which gradients depend on it."""
        value = self._statement.values[0]
        is_computed = isinstance(self._statement.node, ast.Assign | ast.AugAssign) and isinstance(value, ARITHMETIC)
        return self._replacing(value, f"{self._text(value)} * 1.25 + 0.125") if is_computed else None

    def _text(self, node: ast.expr) -> str:
        return OPEN + self._file.segment(node) + CLOSE

    def _replacing(self, node: ast.expr, text: str) -> Edit:
        return Edit(*self._file.span(node), OPEN + text + CLOSE)

    def _between(self, left: ast.expr, right: ast.expr, old: str, new: str) -> Edit:
        """Replace an operator, which stands somewhere between two nodes."""
        start = self._file.text.index(old, self._file.span(left)[1], self._file.span(right)[0])
        return Edit(start, start + len(old), new)

    def _of_the_statement(self) -> Iterator[Edit]:
        node, value = self._statement.node, self._statement.values[0]
        if isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS:
            own, *others = _OPERATORS[type(node.op)]
            yield from (self._between(node.target, value, f"{own}=", f"{other}=") for other in (*others, ""))
        if isinstance(node, ast.Assign) and len(node.targets) == 1 and not _mentions(value, node.targets[0]):
            yield self._between(node.targets[0], value, "=", "+=")
        if isinstance(node, ast.AugAssign | ast.Expr):
            yield Edit(*self._file.span(node), "pass")
        if isinstance(node, ast.Expr):
            yield Edit(*self._file.span(node), f"return {self._file.segment(node)}")
        if isinstance(node, ast.Return | ast.expr):
            items = value.elts if isinstance(value, ast.Tuple) else [value]
            for count in range(1, 2 * MAX_RETURNED):
                yield self._replacing(value, ", ".join([*map(self._text, items), *["None"] * count]))

    def _missing_returns(self) -> Iterator[Edit]:
        """After the last statement of a function that returns nothing, return its latest tensors in any order."""
        node, function = self._statement.node, self._statement.function
        if not isinstance(node, ast.Assign | ast.AugAssign) or not ends_without_return(function, node):
            return
        assigned = [one for one in ast.walk(function.node) if isinstance(one, ast.Name) and type(one.ctx) is ast.Store]
        names = [
            one.id for one in sorted(assigned, key=lambda one: -one.lineno) if function.kinds.get(one.id) == "array"
        ]
        end, newline = self._file.end_of_line(node.end_lineno or node.lineno)
        start = self._file.span(node)[0]
        indent = self._file.text[start - node.col_offset : start]
        for count in range(1, MAX_RETURNED + 1):
            for latest in itertools.permutations(list(dict.fromkeys(names))[:count]):
                for nones in range(MAX_RETURNED):
                    yield Edit(end, end, f"{newline}{indent}return {', '.join([*latest, *['None'] * nones])}")

    def _deletions(self, node: ast.expr) -> Iterator[Edit]:
        if isinstance(node, ast.BinOp):
            yield from (self._replacing(node, self._text(kept)) for kept in (node.left, node.right))
        elif isinstance(node, ast.UnaryOp):
            yield self._replacing(node, self._text(node.operand))
        elif (base := base_of(node)) and is_a_value(node):
            yield self._replacing(node, self._text(base))
        if isinstance(node, ast.Call) and node.args and not isinstance(node.args[0], ast.Starred | ast.Constant):
            yield self._replacing(node, self._text(node.args[0]))

    def _other_operators(self, node: ast.expr) -> Iterator[Edit]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv):  # rounded up, as a grid has to be
            divisor = self._text(node.right)
            yield self._replacing(node, f"({self._text(node.left)} + {divisor} - 1) // {divisor}")
        if isinstance(node, ast.BinOp | ast.Compare):
            operator, right = (
                (node.op, node.right) if isinstance(node, ast.BinOp) else (node.ops[0], node.comparators[0])
            )
            own, *others = _OPERATORS.get(type(operator), ("",))
            yield from (self._between(node.left, right, own, other) for other in others)
        named = node.func if isinstance(node, ast.Call) else node
        if isinstance(named, ast.Attribute):
            end = self._file.span(named)[1]
            for family in (family for family in _FAMILIES if named.attr in family):
                yield from (Edit(end - len(named.attr), end, other) for other in family if other != named.attr)

    def _other_orders(self, node: ast.expr) -> Iterator[Edit]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub | ast.Div | ast.MatMult):
            own = _OPERATORS[type(node.op)][0]
            yield self._replacing(node, f"{self._text(node.right)} {own} {self._text(node.left)}")
        items = node.args if isinstance(node, ast.Call) else node.elts if isinstance(node, ast.Tuple | ast.List) else []
        for first, second in itertools.combinations(items, 2):
            (start, middle), (second_start, end) = self._file.span(first), self._file.span(second)
            text = self._file.text
            yield Edit(start, end, text[second_start:end] + text[middle:second_start] + text[start:middle])

    def _other_constants(self, node: ast.expr) -> Iterator[Edit]:
        is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
        constant = node.operand if isinstance(node, ast.UnaryOp) and is_negated else node
        if not isinstance(constant, ast.Constant):
            return
        if isinstance(value := constant.value, bool):
            yield self._replacing(node, str(not value))
        elif isinstance(value, int | float):
            value = -value if is_negated else value
            others = (value + 1, value - 1, -value, 2 * value, value / 2, 0, 1, -1, 2, -2)
            kept = (type(value)(other) for other in others if isinstance(value, float) or other == int(other))
            yield from (self._replacing(node, str(other)) for other in dict.fromkeys(kept) if other != value)

    def _other_variables(self) -> Iterator[Edit]:
        """Put another variable in the place of one use of a variable, of all its uses, or of a constant."""
        uses: dict[str, list[ast.expr]] = {}
        for node, _ in self._nodes:
            if is_a_value(node) and (name := ast.unparse(node)) in self._variables:
                uses.setdefault(name, []).append(node)
        for name, nodes in uses.items():
            for other in self._like(name):
                yield from (Edit(*self._file.span(node), other) for node in nodes)
                if len(nodes) > 1:
                    yield self._everywhere(nodes, other)
        for node, _ in self._nodes:
            if isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant):
                yield from (Edit(*self._file.span(node), other) for other in self._of_kind("integer", "number"))
            if isinstance(node, ast.Constant) and not isinstance(node.value, str | bool):
                fitting = self._of_kind("array") if node.value is None else self._of_kind("integer", "number")
                yield from (Edit(*self._file.span(node), other) for other in fitting)

    def _like(self, name: str) -> list[str]:
        if self._statement.function.is_kernel:
            return [other for other in self._variables if other != name]
        kinds = ("array",) if self._variables[name] == "array" else ("integer", "number")
        return [other for other in self._of_kind(*kinds) if other != name]

    def _of_kind(self, *kinds: str) -> list[str]:
        return [name for name, kind in self._variables.items() if kind in kinds]

    def _everywhere(self, nodes: list[ast.expr], name: str) -> Edit:
        spans = sorted(map(self._file.span, nodes))
        gaps = (self._file.text[end:start] for (_, end), (start, _) in itertools.pairwise(spans))
        return Edit(spans[0][0], spans[-1][1], name + "".join(gap + name for gap in gaps))

    def _other_writes(self) -> Iterator[Edit]:
        """A write through an index that should add up where the index repeats, or scale what is there."""
        node, (value, *targets) = self._statement.node, self._statement.values
        if len(targets) != 1 or not isinstance(target := targets[0], ast.Subscript):
            return
        base, indexes = self._text(target.value), getattr(target.slice, "elts", [target.slice])
        if not any(isinstance(index, ast.Slice) for index in indexes):
            listed = ", ".join(map(self._file.segment, indexes)) + "," * (len(indexes) == 1)
            yield Edit(*self._file.span(node), f"{base}.index_put_(({listed}), {self._text(value)}, accumulate=True)")
        if isinstance(value, ast.Constant):
            scaled = (f"{self._file.segment(target)} *= {name}" for name in self._of_kind("number"))
            yield from (Edit(*self._file.span(node), text) for text in scaled)

    def _other_counts(self, node: ast.expr, parent: ast.expr | None) -> Iterator[Edit]:
        """Count the elements along other axes."""
        if match := _COUNT.fullmatch(self._file.segment(node)):
            tensor = match["of"] or match["whole"]
            yield from (self._replacing(node, form.format(tensor)) for form in _COUNTS)

    def _small_additions(self, node: ast.expr, parent: ast.expr | None) -> Iterator[Edit]:
        text, kind = self._text(node), self._variables.get(ast.unparse(node))
        forms = ["-{}", "2 * {}", "{} / 2"] if _is_a_term(parent) else []
        if not isinstance(node, ast.Constant):
            forms += ["{} + 1", "{} - 1", "1 - {}", "{} ** 2", "1 / {}"]
        if not isinstance(node, ast.Constant) and kind not in ("integer", "number"):
            forms += ["{}.T", "{}.mT", "{}.conj()", "{}.clone()"]
        if isinstance(node, ast.Name) and isinstance(parent, ast.Subscript | ast.Tuple) and kind == "array":
            forms += ["{}.argsort()"]  # the inverse of a permutation
        yield from (self._replacing(node, form.format(text)) for form in forms)
        if method_of(node) in ("view", "reshape") and (base := base_of(node)):  # which was meant as a transpose
            yield self._replacing(node, f"{self._text(base)}.mT")
        if keyword := _KEYWORDS.get(method_of(node)):
            yield self._file.with_argument(node, keyword)

    def _with_borrowed_code(self, node: ast.expr, parent: ast.expr | None) -> Iterator[Edit]:
        if isinstance(node, ast.Constant) or self._variables.get(ast.unparse(node)) in ("integer", "number"):
            return
        base = base_of(node)
        for suffix in self._borrowed.suffixes:
            if base:
                yield self._replacing(node, self._text(base) + suffix)
            yield self._replacing(node, self._text(node) + suffix)
        if isinstance(node, ast.Call):
            for operand in filter(is_a_value, filter(None, (base, *node.args[:1]))):
                formulas = self._borrowed.formulas_of(self._text(operand), self._variables)
                yield from (self._replacing(node, formula) for formula in formulas)

    def _with_a_variable(self, node: ast.expr, parent: ast.expr | None) -> Iterator[Edit]:
        text = self._text(node)
        for name, kind in self._variables.items():
            operators = ["*", "/"] if _is_a_term(parent) else []
            if parent is None or isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and kind != "array"):
                operators += ["+", "-"]
            yield from (self._replacing(node, f"{text} {operator} {name}") for operator in operators)
            if kind == "number" and _is_a_term(parent):
                yield from (self._replacing(node, f"{text} {operator} (1 - {name})") for operator in "*/")
            if isinstance(node, ast.Constant):
                yield from (self._replacing(node, f"{name} {operator} {text}") for operator in "/-")


def _is_a_term(parent: ast.expr | None) -> bool:
    """Tell whether a factor on a child of this node is one that it would not get on the node itself."""
    if isinstance(parent, ast.BinOp):
        return isinstance(parent.op, ast.Add | ast.Sub)
    return not isinstance(parent, ast.UnaryOp | ast.Attribute | ast.Subscript)


def _mentions(value: ast.expr, target: ast.expr) -> bool:
    return ast.unparse(target) in {ast.unparse(node) for node in ast.walk(value) if isinstance(node, ast.expr)}
