"""Turns the kept changes into a diff of the user's files, keys of a LightningCLI config, or else sentences."""

import ast
import difflib
import json
import os
import re
import tokenize
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from lightning_gpu_tools.core.code_line import location
from lightning_gpu_tools.tune.messages import Script, Site
from lightning_gpu_tools.tune.settings import LOADER_SETTINGS, Changes

_OF_TRAINER = {"precision": "precision", "cudnn.benchmark": "benchmark"}
_CHANNELS_LAST = "{}.to(memory_format=torch.channels_last)"
_MAX_POSITIONAL_ARGUMENTS = 2  # a later one may be the setting


@dataclass
class Edits:
    diff: str = ""
    config: dict[str, Any] = field(default_factory=dict)  # nested, as in the YAML file
    by_hand: list[str] = field(default_factory=list)


def edits_for(changes: Changes, script: Script) -> Edits:
    edits = Edits()
    files: dict[str, _File] = {}

    def file_of(site: Site) -> _File:
        return files.setdefault(site.path, files.get(site.path) or _File(site.path))

    arguments: defaultdict[Site, Changes] = defaultdict(dict)
    for name, value in changes.items():
        keys = _config_keys(name, script.config_keys)
        for key in keys:
            _put(edits.config, key, value)
        for site in () if keys else _sites_of_argument(name, script):
            arguments[site][_OF_TRAINER.get(name, name)] = value
    for site, values in arguments.items():
        if not file_of(site).set_arguments(site, values):
            written = ", ".join(f"{name}={_literal(value)}" for name, value in values.items())
            edits.by_hand.append(f"Pass {written} to the {site.callee} that {_place(site)} makes.")

    fit = script.sites["fit"]
    of_model = [_CHANNELS_LAST] if "channels_last" in changes else []
    if "torch.compile" in changes:
        of_model += script.compile_statements
    model = file_of(fit).first_argument(fit) if of_model else None
    for statement in of_model:
        if not (model and file_of(fit).insert_before(fit, statement.format(model))):
            edits.by_hand.append(f"End the module's __init__ with: {statement.format('self')}")
    if "threads" in changes and script.ranks > 1:  # Lightning would override the call
        edits.by_hand.append(f"Set OMP_NUM_THREADS={changes['threads']} in the environment.")
    for statement in _statements(changes, script):
        if not file_of(fit).insert_before(fit, statement):
            edits.by_hand.append(f"Call {statement} before training.")
    edits.diff = "".join(each.diff() for each in files.values())
    return edits


def _statements(changes: Changes, script: Script) -> list[str]:
    statements = []
    if "threads" in changes and script.ranks == 1:
        statements.append(f"torch.set_num_threads({changes['threads']})")
    if "tf32" in changes:
        statements.append('torch.set_float32_matmul_precision("high")')
    if "cudnn.benchmark" in changes and "trainer" not in script.sites:
        statements.append("torch.backends.cudnn.benchmark = True")
    return statements


def _sites_of_argument(name: str, script: Script) -> tuple[Site, ...]:
    if name in LOADER_SETTINGS:
        return script.loader_sites
    owner = "trainer" if name in _OF_TRAINER else "optimizer" if name == "fused" else ""
    return (script.sites[owner],) if owner in script.sites else ()


def _config_keys(name: str, keys: tuple[str, ...]) -> list[str]:
    if name in _OF_TRAINER:
        return [f"trainer.{_OF_TRAINER[name]}"] if keys else []
    if name == "fused":
        return ["optimizer.init_args.fused"] if "optimizer.class_path" in keys else []
    return [each for each in keys if name in LOADER_SETTINGS and each.endswith(f".{name}")]


def _put(config: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        config = config.setdefault(section, {})
    config[name] = value


def _literal(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _place(site: Site) -> str:
    return location(site.path, site.line) if site.path else "a library"


class _File:
    """Each edit returns whether it could be made. The file itself is never written."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._replacements: list[tuple[int, int, str]] = []  # of spans of UTF-8 bytes, in which ast counts
        self._needs_torch = False
        try:
            with tokenize.open(path) as file:
                self._source = file.read().removesuffix("\n").encode() + b"\n"
            self._tree = ast.parse(self._source.decode())
        except (OSError, SyntaxError, ValueError):
            self._source = b""
            self._tree = ast.parse("")
        self._lines = self._source.splitlines(keepends=True)

    def set_arguments(self, site: Site, values: Changes) -> bool:
        call = self._call(site)
        if call is None or len(call.args) > _MAX_POSITIONAL_ARGUMENTS:
            return False
        given = {each.arg: each.value for each in call.keywords}
        new = [f"{name}={_literal(value)}" for name, value in values.items() if name not in given]
        if new and (None in given or any(isinstance(each, ast.Starred) for each in call.args)):
            return False
        before = list(self._replacements)
        for name in values.keys() & given.keys():
            self._replacements.append((*self._span(given[name]), _literal(values[name or ""])))
        if new:
            self._append(call, ", ".join(new))
        try:
            ast.parse(self._changed().decode())
        except SyntaxError:  # as after a generator without its own parentheses
            self._replacements = before
            return False
        return True

    def first_argument(self, site: Site) -> str | None:
        """Return the model in that call, if it has a name."""
        call = self._call(site)
        models = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "model")] if call else []
        return ast.unparse(models[0]) if models and isinstance(models[0], ast.Name | ast.Attribute) else None

    def insert_before(self, site: Site, code: str) -> bool:
        statements = [each for each in ast.walk(self._tree) if isinstance(each, ast.stmt) and _covers(each, site.line)]
        if not statements:
            return False
        statement = statements[-1]  # the innermost
        start, _ = self._span(statement)
        indent = self._lines[statement.lineno - 1][: statement.col_offset].decode()
        if indent.strip():  # it follows another on its line
            return False
        self._replacements.append((start, start, f"{code}\n{indent}"))
        self._needs_torch |= "torch." in code
        return True

    def diff(self) -> str:
        first_edit = min((start for start, _, _ in self._replacements), default=0)
        imports = [each for each in self._tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
        imports = [each for each in imports if self._span(each)[0] < first_edit]
        names = {each.asname or each.name.split(".")[0] for statement in imports for each in statement.names}
        lines = self._changed().splitlines(keepends=True)
        if self._needs_torch and "torch" not in names:
            lines.insert((imports[-1].end_lineno or 0) if imports else 0, b"import torch\n")
        name = os.path.relpath(self._path) if self._replacements else ""
        before, after = ([line.decode() for line in each] for each in (self._lines, lines))
        return "".join(difflib.unified_diff(before, after, name, name, n=0))

    def _changed(self) -> bytes:
        changed = self._source
        for start, end, text in sorted(self._replacements, key=lambda each: each[0])[::-1]:
            changed = changed[:start] + text.encode() + changed[end:]
        return changed

    def _call(self, site: Site) -> ast.Call | None:
        calls = [each for each in ast.walk(self._tree) if isinstance(each, ast.Call) and _covers(each, site.line)]
        named = [each for each in calls if getattr(each.func, "attr", getattr(each.func, "id", "")) == site.callee]
        return named[0] if len(named) == 1 else None

    def _append(self, call: ast.Call, text: str) -> None:
        closing = self._span(call)[1] - 1
        ends = [self._span(each)[1] for each in (*call.args, *call.keywords)]
        if not ends:
            self._replacements.append((closing, closing, text))
            return
        # An argument's own parentheses lie outside its span.
        rest = re.sub(rb"#.*", lambda comment: b" " * len(comment[0]), self._source[max(ends) : closing])
        end = max(ends) + rest.rfind(b")") + 1
        self._replacements.append((end, end, f", {text}"))

    def _span(self, node: Any) -> tuple[int, int]:
        def offset(line: int, column: int) -> int:
            return sum(map(len, self._lines[: line - 1])) + column

        return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)


def _covers(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)
