"""Find side effects in source code, without running it. ``tests/test_layout.py`` applies this to ``pure/``.

A helper may fill a buffer that its caller has just allocated, as a kernel does for its operator. So a write to an
argument is followed from caller to caller, and is a side effect once it reaches a function that is called from outside.
Functions are matched by name, and the result of a call is taken to be new unless it is a known view. The check is
therefore no proof: ``tests/pure/test_transforms.py`` also calls every public function and compares its arguments.
"""

import ast
import contextlib
import re
from typing import NamedTuple

# An operator may keep its compiler's cache: KERNELS may remember whether there is a compiler, COMPILED what it made.
KERNELS = "pure/kernels/"
COMPILED = "pure/kernels/compiled/"

IMPURE_MODULES = {"warnings", "logging", "random", "secrets", "subprocess", "atexit"}
IMPURE_CALLS = re.compile(
    r"print|input|(.*\.)?warn|sys\.std(out|err)\..*|os\.(putenv|chdir)|(np|numpy)\.random\..*"
    r"|torch(\.\w+)*\.(manual_seed|seed|set_(?!grad_enabled)\w+|use_deterministic_algorithms)"
)
RANDOM_DRAWS = re.compile(
    r"torch\.(rand\w*|normal|poisson)|.*\.(bernoulli_?|multinomial|dropout|(\w*uniform|\w*normal|random|exponential)_)"
)
CACHES = re.compile(r"(functools\.)?(lru_)?cache")
FILE_CALLS = re.compile(r"open|torch\.save|.*\.(write_bytes|write_text|mkdir|unlink)")
REGISTRATIONS = re.compile(r"(.*\.)?(Library|custom_op)|torch(\.\w+)*\.(define|impl|register\w*)")

# What changes its subject, besides torch's functions and methods whose names end in an underscore.
CHANGES = {
    *("append", "clear", "extend", "insert", "pop", "popitem", "remove", "setdefault", "update"),
    *("setattr", "delattr", "__setattr__"),
}
# Methods and functions whose result may share memory with the object, or with the first argument.
VIEWS = {
    *("as_strided", "chunk", "contiguous", "cpu", "detach", "diagonal", "double", "expand", "expand_as", "flatten"),
    *("float", "movedim", "narrow", "numpy", "permute", "ravel", "reshape", "reshape_as", "select", "split"),
    *("squeeze", "t", "to", "transpose", "type_as", "unbind", "unflatten", "unsqueeze", "view", "view_as"),
    *("array_of", "as_tensor", "from_iterable", "getattr", "items", "values", "vars", "view_as_real"),
}
NEW_CONTAINERS = {"chain", "copy", "dict", "enumerate", "iter", "list", "reversed", "sorted", "tuple"}
INDEX_TENSOR = re.compile(r"\w+\.(arange|argsort|nonzero|randperm)\(.*")  # Indexing with one makes a copy.
MODULES = re.compile(r"(torch|nn|object|chain)(\.\w+)*")  # In torch.f(x), unlike y.f(x), the subject is x.
PLAIN_ATTRIBUTES = {"shape", "ndim", "dtype", "device"}
PLAIN_ANNOTATIONS = re.compile(r"((int|float|bool|str|None)( \| )?)+")

GLOBAL = "global state"


class Finding(NamedTuple):
    path: str
    line: int
    what: str

    def __str__(self):
        return f"{self.path}:{self.line}: {self.what}"


def last_name(node):
    """``c`` for ``a.b.c``."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def is_in_place(name):
    return name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_", "bool_")


def forbidden_constructs(path, tree):
    """The side effects that show in one statement or call."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield Finding(path, node.lineno, ast.unparse(node))
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            if IMPURE_MODULES.intersection(modules):
                yield Finding(path, node.lineno, ast.unparse(node))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node).startswith("torch."):
                yield Finding(path, node.lineno, f"patches {ast.unparse(node)}")
        elif isinstance(node, ast.FunctionDef) and not path.startswith(KERNELS):
            if any(CACHES.fullmatch(ast.unparse(decorator)) for decorator in node.decorator_list):
                yield Finding(path, node.lineno, f"caches {node.name}")
        elif isinstance(node, ast.Call) and is_forbidden_call(path, node):
            yield Finding(path, node.lineno, f"calls {ast.unparse(node.func)}")


def is_forbidden_call(path, call):
    name = ast.unparse(call.func)
    if RANDOM_DRAWS.fullmatch(name):
        return "generator" not in [keyword.arg for keyword in call.keywords]
    if REGISTRATIONS.fullmatch(name):
        return not (call.args and re.match(r"f?'regrow('|::)", ast.unparse(call.args[0])))
    if CACHES.fullmatch(name):
        return not path.startswith(KERNELS)
    if FILE_CALLS.fullmatch(name):
        return not path.startswith(COMPILED)
    return bool(IMPURE_CALLS.fullmatch(name))


class Function(NamedTuple):
    path: str
    node: ast.FunctionDef
    is_method: bool

    def parameters(self):
        arguments = self.node.args
        starred = [one for one in (arguments.vararg, arguments.kwarg) if one]
        return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *starred]

    def owns(self, parameter):
        """Whether the parameter is an object that the function is there to set up, or a value that cannot change."""
        if parameter.arg == "self":
            return self.node.name in ("__init__", "__post_init__", "__setstate__") or self.path.startswith(COMPILED)
        if parameter.arg == "ctx":  # autograd makes one for each call
            return True
        return bool(parameter.annotation and PLAIN_ANNOTATIONS.fullmatch(ast.unparse(parameter.annotation)))


class Origin(NamedTuple):
    """A parameter that a value comes from. A write to the value changes the parameter if ``inside`` is empty.

    Otherwise the value is a new container, and ``inside`` leads to the parameter: each step is an index into a tuple,
    or ``None`` for any item.
    """

    parameter: str
    inside: tuple = ()


def wrapped(origins, index=None):
    return {Origin(parameter, (index, *inside)) for parameter, inside in origins}


def item_of(origins, index=None):
    found = set()
    for parameter, inside in origins:
        if not inside or index is None or inside[0] in (None, index):
            found.add(Origin(parameter, inside[1:]))
    return found


def subject_of(call):
    """``x`` in ``x.f()``, ``f(x)`` and ``torch.f(x)``."""
    if isinstance(call.func, ast.Attribute) and not MODULES.fullmatch(ast.unparse(call.func.value)):
        return call.func.value
    return call.args[0] if call.args else None


class Writes(ast.NodeVisitor):
    """Go through one function in order, and record in ``lines`` where it first writes to each parameter."""

    def __init__(self, function, package):
        self.function = function
        self.package = package
        self.lines = {}
        self.index_tensors = set()
        self.locals = {}
        for parameter in function.parameters():
            origins = set() if function.owns(parameter) else {Origin(parameter.arg)}
            is_starred = parameter in (function.node.args.vararg, function.node.args.kwarg)
            self.locals[parameter.arg] = wrapped(origins) if is_starred else origins
        if is_in_place(function.node.name):  # A kernel may write by address, which no statement shows.
            self.write({Origin(function.parameters()[0].arg)}, function.node)
        for statement in function.node.body:
            self.visit(statement)

    def origins(self, node):
        match node:
            case ast.Name() if node.id in self.locals:
                return self.locals[node.id]
            case ast.Name():
                return {Origin(GLOBAL)}
            case ast.Attribute() if node.attr not in PLAIN_ATTRIBUTES:
                return item_of(self.origins(node.value))
            case ast.Subscript() if self.index_tensors.isdisjoint(map(last_name, ast.walk(node.slice))):
                return item_of(self.origins(node.value))
            case ast.Starred():
                return item_of(self.origins(node.value))
            case ast.NamedExpr():
                return self.origins(node.value)
            case ast.IfExp():
                return self.origins(node.body) | self.origins(node.orelse)
            case ast.BoolOp():
                return set().union(*map(self.origins, node.values))
            case ast.Tuple():
                return set().union(*(wrapped(self.origins(part), index) for index, part in enumerate(node.elts)))
            case ast.List() | ast.Set():
                return wrapped(set().union(*map(self.origins, node.elts)))
            case ast.Dict():
                return wrapped(set().union(*map(self.origins, node.values)))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                with self.inner_scope(node.generators):
                    return wrapped(self.origins(node.value if isinstance(node, ast.DictComp) else node.elt))
            case ast.Call():
                return self.origins_of_result(node)
        return set()

    def origins_of_result(self, call):
        name = last_name(call.func)
        if name == "zip":
            items = [item_of(self.origins(argument)) for argument in call.args]
            return wrapped(set().union(*(wrapped(item, index) for index, item in enumerate(items))))
        if name in VIEWS or is_in_place(name):
            return self.origins(subject_of(call))
        if name in ("get", "next"):
            return item_of(self.origins(subject_of(call)))
        if name in NEW_CONTAINERS:
            return wrapped(item_of(self.origins(subject_of(call))))
        return set()

    def write(self, origins, node):
        for parameter, inside in origins:
            if not inside and not (parameter == GLOBAL and self.function.path.startswith(COMPILED)):
                self.lines.setdefault(parameter, node.lineno)

    def bind(self, target, origins):
        if isinstance(target, ast.Name):
            self.locals[target.id] = origins
        elif isinstance(target, ast.Starred):
            self.bind(target.value, wrapped(origins))
        elif isinstance(target, ast.Tuple | ast.List):
            index = 0
            for part in target.elts:
                if isinstance(part, ast.Starred):
                    index = None  # The positions from here on are unknown.
                self.bind(part, item_of(origins, index))
                if index is not None:
                    index += 1
        else:
            self.write(self.origins(target.value), target)

    @contextlib.contextmanager
    def inner_scope(self, loops=()):
        outer = dict(self.locals)
        for loop in loops:
            self.bind(loop.target, item_of(self.origins(loop.iter)))
        yield
        self.locals = outer

    def branches(self, *blocks):
        """Afterwards a name may have what any of the blocks left in it."""
        after = {}
        for block in blocks:
            with self.inner_scope():
                for statement in block:
                    self.visit(statement)
                for name, origins in self.locals.items():
                    after[name] = after.get(name, set()) | origins
        self.locals = after

    def visit_Assign(self, node):
        self.visit(node.value)
        origins = self.origins(node.value)
        for target in node.targets:
            self.bind(target, origins)
            if INDEX_TENSOR.fullmatch(ast.unparse(node.value)):
                self.index_tensors.add(ast.unparse(target))

    def visit_AnnAssign(self, node):
        if node.value:
            self.visit(node.value)
            self.bind(node.target, self.origins(node.value))

    visit_NamedExpr = visit_AnnAssign

    def visit_AugAssign(self, node):
        self.visit(node.value)
        self.write(self.origins(node.target), node)
        if not isinstance(node.target, ast.Name):
            self.bind(node.target, set())

    def visit_Delete(self, node):
        for target in node.targets:
            self.bind(target, set())

    def visit_withitem(self, node):
        self.visit(node.context_expr)
        if node.optional_vars:
            self.bind(node.optional_vars, set())

    def visit_If(self, node):
        self.visit(node.test)
        self.branches(node.body, node.orelse)

    visit_While = visit_If

    def visit_For(self, node):
        self.visit(node.iter)
        self.bind(node.target, item_of(self.origins(node.iter)))
        self.branches(node.body, node.orelse)

    def visit_ListComp(self, node):
        with self.inner_scope(node.generators):
            self.generic_visit(node)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_FunctionDef(self, node):
        """The parameters of an inner function count as the outer one's."""
        with self.inner_scope():
            for parameter in Function("", node, False).parameters():
                self.locals[parameter.arg] = {Origin(parameter.arg)}
            self.generic_visit(node)

    visit_Lambda = visit_FunctionDef

    def visit_Call(self, node):
        self.generic_visit(node)
        name, subject = last_name(node.func), subject_of(node)
        buffers = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
        if is_in_place(name) or name == "increment_version":  # which a kernel calls when it writes by address
            buffers.append(subject)
        if name == "partial":
            buffers += self.package.written_by(node.args[0], node.args[1:], node.keywords, self.function.path)
        elif not (isinstance(node.func, ast.Name) and name in self.locals):
            buffers += self.package.written_by(node.func, node.args, node.keywords, self.function.path)
        for buffer in buffers:  # It may be a list of tensors.
            self.write(item_of(self.origins(buffer)), node)
        is_a_rules_update = name == "update" and len(node.args) > 1
        if name in CHANGES and not is_a_rules_update:
            self.write(self.origins(subject), node)


class Package:
    """The functions of some modules, with the parameters that each writes to, itself or through what it calls."""

    def __init__(self, trees):
        self.functions = []
        for path, tree in trees.items():
            self.functions += [Function(path, node, False) for node in tree.body if isinstance(node, ast.FunctionDef)]
            for cls in (node for node in tree.body if isinstance(node, ast.ClassDef)):
                self.functions += [Function(path, node, True) for node in cls.body if isinstance(node, ast.FunctionDef)]
        self.by_name = {}
        for function in self.functions:
            self.by_name.setdefault(function.node.name, []).append(function)
        self.written = {function: {} for function in self.functions}
        while self.find_more_writes():
            pass

    def find_more_writes(self):
        before = sum(map(len, self.written.values()))
        for function in self.functions:
            self.written[function] = Writes(function, self).lines
        return sum(map(len, self.written.values())) > before

    def written_by(self, called, arguments, keywords, path):
        """The arguments that a call in the module at ``path`` writes to."""
        callees = self.by_name.get(last_name(called), [])
        if isinstance(called, ast.Name):
            callees = [callee for callee in callees if not callee.is_method]
            callees = [callee for callee in callees if callee.path == path] or callees
        written = []
        for callee in callees:
            values = [called.value, *arguments] if callee.is_method else arguments
            passed = dict(zip((parameter.arg for parameter in callee.parameters()), values, strict=False))
            passed |= {keyword.arg: keyword.value for keyword in keywords}
            written += [passed[name] for name in self.written[callee] if name in passed]
        return written


class Uses:
    """The names that some modules call at import (as decorators are), call in functions, and pass as values."""

    def __init__(self, trees):
        self.at_import = set()
        self.called = set()
        self.passed = set()  # with the path of the module that does so, or None if that has imported the name
        for path, tree in trees.items():
            self.add(path, tree)

    def add(self, path, tree):
        nodes = list(ast.walk(tree))
        imported = {node.name for node in nodes if isinstance(node, ast.alias)}
        calls = {node.func for node in nodes if isinstance(node, ast.Call)}
        early = {decorator for node in nodes for decorator in getattr(node, "decorator_list", [])}
        early |= {getattr(node.value, "func", None) for node in tree.body if isinstance(node, ast.Expr)}
        for node in nodes:
            if node in early:
                self.at_import.add(last_name(node))
            elif node in calls:
                self.called.add(last_name(node))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.passed.add((None if node.id in imported else path, node.id))

    def is_passed(self, function):
        return not self.passed.isdisjoint([(None, function.node.name), (function.path, function.node.name)])


def side_effects(trees, used_outside):
    """What is not pure in ``trees``, the modules by their paths. Other code calls the names ``used_outside``."""
    found = [finding for path, tree in trees.items() for finding in forbidden_constructs(path, tree)]
    uses = Uses(trees)
    for function, lines in Package(trees).written.items():
        name = function.node.name
        if name in uses.at_import - uses.called and not uses.is_passed(function):
            continue  # It finishes the definition of a function or module.
        is_called_from_outside = name in used_outside
        if not function.path.startswith(COMPILED):  # There, a kernel passes its parts to the threads that run them.
            is_called_from_outside |= function.is_method or uses.is_passed(function) or name not in uses.called
        for parameter, line in lines.items():
            if is_called_from_outside or parameter == GLOBAL:
                found.append(Finding(function.path, line, f"{name} writes to {parameter}"))
    return sorted(found)
