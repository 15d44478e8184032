"""Checks that each folder of src/ imports only from those before it, and that no files import each other in a ring."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
FOLDERS = (
    *("config", "random", "tensor", "formula", "backend", "autograd", "ops"),
    *("checkpoint", "tree", "activation", "init", "layer", "functional"),
    *("quant", "model", "loss", "lora", "optim", "parallel"),
    *("nn", "trainable", "gradient_check"),
)

# A trait's provided methods call functions that take the trait, so those files and this one need each other.
MUTUAL = SOURCE / "tree" / "layer"
# A backward pass that is itself differentiated records ops, and every op can start a backward pass.
RECURSION = (SOURCE / "autograd" / "pass", SOURCE / "autograd" / "recorded_sum")


def paths_in(file: Path) -> list[list[str]]:
    """The paths from `crate` or `super` that the code names, with each list in braces spelt out."""
    code = re.sub(r"//.*", "", file.read_text())
    found = re.findall(r"(?<!pub\()(?<!\$)\b((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?", code)
    return [[*stem.split("::"), *re.findall(r"\w+", item)] for stem, items in found for item in items.split(",")]


def module_at(file: Path, path: list[str]) -> Path:
    """The file or the folder in which a path ends."""
    place = file.parent if file.name == "mod.rs" else file.with_suffix("")
    for step in path:
        if step == "crate":
            place = SOURCE
        elif step == "super":
            place = place.parent
        elif (place / step).is_dir() or (place / f"{step}.rs").is_file():
            place /= step
        else:
            break
    return place


def main() -> None:
    imports: dict[Path, set[Path]] = {}
    for file in sorted(SOURCE.glob("*/**/*.rs")):
        if "tests" in file.with_suffix("").relative_to(SOURCE).parts:
            continue
        own = file.parent if file.name == "mod.rs" else file.with_suffix("")
        imports[own] = {module_at(file, path) for path in paths_in(file)} - {own, SOURCE}
        if file.name == "mod.rs":
            imports[own] |= {child.with_suffix("") for child in own.iterdir()} - {own / "mod"}
        for target in imports[own]:
            ranks = [FOLDERS.index(place.relative_to(SOURCE).parts[0]) for place in (own, target)]
            if ranks[1] > ranks[0]:
                sys.exit(f"{file} imports from {target}, which comes later")
    imports[MUTUAL] = {target for target in imports[MUTUAL] if MUTUAL not in imports.get(target, ())}
    imports[RECURSION[0]].remove(RECURSION[1])
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        sys.exit("a ring of imports: " + " <- ".join(str(place.relative_to(SOURCE)) for place in error.args[1]))
    print(f"{len(imports)} modules, and no ring")


if __name__ == "__main__":
    main()
