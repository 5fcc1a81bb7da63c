"""Which of the host's names our source uses, read from its syntax, and which part of the contract must name each."""

import ast
import collections
import pkgutil
import re
import types

from . import ROOT

_PACKAGES = ("comfy", "comfy_api", "comfy_aimdo", "comfy_kitchen", "comfyui_version", "folder_paths", "nodes")
PATCHER = "comfy.model_patcher.ModelPatcherDynamic"
_PARTS = {  # by the starts of their files' names
    "plan": "call/(plan|feature|nans|faults)|patcher/record|(measuring/)?report|contract|schema|server/routes|"
    "files/paths|__init__",
    "compile": "(features/)?compile|call/",
    "optimize": "(features/)?optimize",
    "measuring": "measuring/tuning",
    "attention": "(features/)?attention",
    "step cache": "(features/)?stepcache",
    "offload": "(features/)?offload",
    "parallel": "(features/)?parallel",
    "bench": "measuring/bench",
    "sampling": "measuring/|compare|calibrate|warmup",
    "files": "files|server/catalog|load|save|clip|conditioning|vae",
    "quantize": "",
}


def _owner_and_name(dotted):
    """Cut behind a module's member, or behind that of a class."""
    parts = dotted.split(".")
    for end in range(1, len(parts) + 1):
        if not isinstance(found := pkgutil.resolve_name(".".join(parts[:end])), types.ModuleType):
            end += isinstance(found, type) and end < len(parts)
            return ".".join(parts[: end - 1]), parts[end - 1]
    return None


def _uses(tree, members):
    """Each name, and whether it is needed to import the file."""
    imported, dotted = {}, []
    late = {id(n) for f in ast.walk(tree) if isinstance(f, ast.FunctionDef) for line in f.body for n in ast.walk(line)}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import) else ():
            top = alias.name.partition(".")[0]
            imported[alias.asname or top] = alias.name if alias.asname else top
        for alias in node.names if isinstance(node, ast.ImportFrom) and not node.level else ():
            dotted.append((imported.setdefault(alias.asname or alias.name, f"{node.module}.{alias.name}"), node))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            head, *rest = ast.unparse(node).split(".")
            if head in imported and all(part.isidentifier() for part in rest):
                dotted.append((".".join([imported[head], *rest]), node))
            elif node.attr in members:
                yield (PATCHER, node.attr), False
    for name, node in dotted:
        public = name.startswith("comfy_api.latest") or "__" in name
        if name.partition(".")[0] in _PACKAGES and not public and (found := _owner_and_name(name)):
            yield found, id(node) not in late


def _imported_with(path, seen):
    if path.is_relative_to(ROOT / "nodes") and path.is_file() and path not in seen:
        seen.add(path)
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    _imported_with(path.parents[node.level - 1] / f"{name.replace('.', '/')}.py", seen)
    return seen


def needs(patcher_class, patcher):
    """By part of the contract: pairs of an owner and a name."""
    members = {name for name in (*dir(patcher_class), *vars(patcher)) if not name.startswith("__")}
    uses = {path: list(_uses(ast.parse(path.read_text()), members)) for path in (ROOT / "nodes").rglob("*.py")}
    found = collections.defaultdict(set)
    for path in uses:
        name = path.relative_to(ROOT / "nodes").as_posix()
        part = next(part for part, starts in _PARTS.items() if re.match(f"(host/)?({starts})", name))
        for other in _imported_with(path, set()) if name.startswith("host/") else [path]:
            found[part] |= {pair for pair, to_import in uses[other] if to_import or other == path}
    for part in _PARTS:
        owners = {owner for owner, _ in found[part] | found["plan"]}
        found[part] = {pair for pair in found[part] if ".".join(pair) not in owners}
    return {part: found[part] - (set() if part == "plan" else found["plan"]) for part in _PARTS}
