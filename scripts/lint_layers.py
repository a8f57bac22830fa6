"""Checks the includes of all C against the folder table in docs/architecture.md.

A row's first cell names folders, and its last says what they may use: other folders, `tilec.h`,
or "all above". A folder may also use whatever those may use, except through `tilec.h`.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PUBLIC_HEADER = "tilec.h"


def read_table(page: str) -> dict[str, set[str]]:
    """What each folder may use directly, by its last name."""
    rows = [
        (re.findall(r"`(?:src/)?(\w+)/?`", cells[0]), cells[-1])
        for line in page.splitlines()
        if re.match(r"\| `(src|python)/", line)
        for cells in [line.strip("| ").split("|")]
    ]
    known = {folder for folders, _ in rows for folder in folders} | {PUBLIC_HEADER}
    uses: dict[str, set[str]] = {}
    for folders, cell in rows:
        named = set(re.findall(r"tilec\.h|\w+", cell)) & known
        if "all above" in cell:
            named |= set(uses)
        uses.update({folder: named | set(folders) for folder in folders})
    return uses


def reachable(uses: dict[str, set[str]], folder: str) -> set[str]:
    found, pending = set(), [folder]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += uses.get(name, ())
    return found


def includes(path: Path) -> Iterator[tuple[int, str]]:
    """The project's folders, and its public header, that a file includes, by line."""
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if match := re.match(r'\s*#\s*include\s*["<](.+)[">]', line):
            name = match[1]
            if name == PUBLIC_HEADER or name.startswith("..") or (ROOT / "src" / name).exists():
                yield number, name.partition("/")[0]


def violations(uses: dict[str, set[str]]) -> Iterator[str]:
    folders = [path for path in (ROOT / "src").iterdir() if path.is_dir()] + [ROOT / "python"]
    for name in sorted(set(uses) - {folder.name for folder in folders}):
        yield f"docs/architecture.md: there is no folder {name}"
    for folder in sorted(folders):
        if folder.name not in uses:
            yield f"docs/architecture.md: the table lacks {folder.relative_to(ROOT)}"
            continue
        allowed = reachable(uses, folder.name)
        for path in sorted(folder.rglob("*.[ch]")):
            for line, used in includes(path):
                if used not in allowed:
                    yield f"{path.relative_to(ROOT)}:{line}: {folder.name} may not use {used}"


def main() -> int:
    uses = read_table((ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    problems = list(violations(uses))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
