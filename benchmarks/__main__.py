"""Run the suites, and print their tables. Every module here that has a `run` function is one."""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks.harness import describe_machine


def main() -> None:
    modules = sorted(Path(__file__).parent.glob("*.py"))
    suites = [path.stem for path in modules if "\ndef run(" in path.read_text(encoding="utf-8")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"{', '.join(suites)}; or one function of a suite, such as solve.growth"
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    names = parser.parse_args().names or suites
    if unknown := [name for name in names if name.partition(".")[0] not in suites]:
        parser.error(f"no suite is called {unknown[0]!r}; choose from {choices}")
    print(f"# `{parser.prog} {' '.join(names)}`\n\n{describe_machine()}")
    for name in names:
        suite, _, part = name.partition(".")
        getattr(import_module(f"benchmarks.{suite}"), part or "run")()


if __name__ == "__main__":
    main()
