"""Checks that no modules import each other in a circle, and that burn-amp's keep the order of its lib.rs."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
Module = tuple[str, ...]


def paths(text: str) -> Iterator[list[str]]:
    """Each path in the code of a file, with the braces of a `use` multiplied out."""
    code = re.sub(r"//.*", "", text)
    group = re.compile(r"((?:\w+::)+)\{([^{}]*)\}")
    while group.search(code):
        code = group.sub(lambda it: ",".join(it[1] + part.strip() for part in it[2].split(",")), code)
    return (path.split("::") for path in re.findall(r"\w+(?:::\w+)+", code))


def imports(source: Path) -> dict[Module, set[Module]]:
    """The modules that each one names. What a parent hands on counts for the module that defines it."""
    files = {path.relative_to(source).with_suffix("").parts: path for path in source.rglob("*.rs")}
    texts = {
        parts[:-1] if parts[-1] in ("mod", "lib") else parts: files[parts].read_text() for parts in files
    }
    homes = {
        (*module, path[-1]): (*module, path[0])
        for module, text in texts.items()
        for path in paths("\n".join(re.findall(r"^(?:pub )?use [^;]+", text, re.MULTILINE)))
        if (*module, path[0]) in texts
    }
    found: dict[Module, set[Module]] = defaultdict(set)
    for module, text in texts.items():
        for path in (path for path in paths(text) if path[0] in ("crate", "super")):
            target: Module = () if path[0] == "crate" else module[:-1]
            for name in path[1:]:
                target = (*target, name) if (*target, name) in texts else homes.get((*target, name), target)
            found[module].add(target)
    return found


def among_siblings(source: Path) -> dict[Module, set[Module]]:
    """The same, with each import lifted to the two modules that share a folder."""
    lifted: dict[Module, set[Module]] = defaultdict(set)
    for module, targets in imports(source).items():
        for target in targets:
            pairs = enumerate(zip(module, target, strict=False))
            depth = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
            if depth is not None:
                lifted[module[: depth + 1]].add(target[: depth + 1])
    return lifted


def problems() -> Iterator[str]:
    for crate in ("burn-amp", "burn-amp/core", "burn-safe-norm"):
        try:
            TopologicalSorter(among_siblings(ROOT / crate / "src")).prepare()
        except CycleError as error:
            circle = " <- ".join("::".join(module) for module in error.args[1])
            yield f"{crate} has a circle of imports: {circle}"
    order = re.findall(r"^(?:pub )?mod (\w+);", (ROOT / "burn-amp/src/lib.rs").read_text(), re.MULTILINE)
    for (module, *inner), targets in among_siblings(ROOT / "burn-amp/src").items():
        for target, *_ in targets:
            if not inner and order.index(target) < order.index(module):
                yield f"burn-amp's `{module}` may not import `{target}`, which lib.rs lists before it"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
