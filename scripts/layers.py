"""Checks that burn-amp's modules import only from those that lib.rs lists after them, not from the root."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "burn-amp/src"


def main() -> None:
    order = re.findall(r"^mod (\w+);", (SOURCE / "lib.rs").read_text(), re.MULTILINE)
    problems = []
    for path in sorted(SOURCE.rglob("*.rs")):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".rs")
        allowed = order[order.index(own) :] if own in order else order
        for number, line in enumerate(path.read_text().splitlines(), 1):
            for name in re.findall(r"\bcrate::(\w+|\{)", line.split("//")[0]):
                if name not in allowed:
                    problems.append(f"{path}:{number}: `{own}` may not import `crate::{name}`")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
