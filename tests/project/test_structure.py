"""Rules of the architecture that no linter holds."""

import ast

from helpers import ROOT


def attributes_assigned(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield node, isinstance(node.value, ast.Name) and node.value.id == "self"


def fields_of(tree):
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    declared = {x.target.id for own in classes for x in own.body if isinstance(x, ast.AnnAssign)}
    return declared | {node.attr for node, is_own in attributes_assigned(tree) if is_own}


def test_no_file_assigns_the_fields_of_anothers_class():
    folders = ("state", "training", "checkpoint", "standalone", "distributed", "interop", "cli")
    files = [x for folder in folders for x in (ROOT / "updaters" / folder).rglob("*.py")]
    trees = {file: ast.parse(file.read_text(encoding="utf-8")) for file in files}
    fields = {file: fields_of(tree) for file, tree in trees.items()}
    ours = set().union(*fields.values()) - {"optimizer"}  # torch's schedulers have one too
    assert {"progress", "epoch", "in_eval"} <= ours
    assert not [
        f"{file.name}:{node.lineno} {node.attr}"
        for file, tree in trees.items()
        for node, is_own in attributes_assigned(tree)
        if not is_own and node.attr in ours - fields[file]
    ]
