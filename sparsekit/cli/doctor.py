"""List the devices that can be used, or check every kernel of one against the CPU."""

import argparse
import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from sparsekit.kernels import DEVICE_KINDS, get_backend
from sparsekit.kernels.interface import Backend

from ._checks import checks_for, find_fault
from ._output import print_json, print_table

_PACKAGES = ("sparsekit", "numpy", "scipy", "numba", "torch", "torch-neuronx", "nki", "neuronx-cc")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="run each of this device's kernels on a small problem")
    parser.add_argument(
        "--compile-only",
        action="store_true",
        help="with --device neuron: compile each kernel with AWS's SDK, and run it on the emulator",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.compile_only:
        from sparsekit.kernels.trainium.compiling import compile_only  # It needs an extra.

        with compile_only(arguments.device) as backend:
            return _report(arguments, backend)
    return _report(arguments, None if arguments.device is None else get_backend(arguments.device))


def _report(arguments: argparse.Namespace, backend: Backend[Any, Any] | None) -> int:
    versions = _versions()
    if not arguments.json:
        print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")

    if backend is None:
        obstacles = {kind: _obstacle(kind) for kind in DEVICE_KINDS}
        if arguments.json:
            devices = {k: {"available": not why, "reason": why} for k, why in obstacles.items()}
            print_json({"versions": versions, "devices": devices})
        else:
            print_table((kind, why or "available") for kind, why in obstacles.items())
        return 0

    faults = {}
    for name, tolerance, work in checks_for(backend):
        faults[name] = fault = find_fault(work, tolerance)
        if not arguments.json:  # As they come, since each may take seconds to compile.
            print(f"{name:<48}{f'FAILED: {fault}' if fault else 'ok'}", flush=True)
    passed = sum(fault is None for fault in faults.values())
    if arguments.json:
        checks = {name: {"passed": not why, "reason": why} for name, why in faults.items()}
        print_json({"versions": versions, "device": backend.name, "checks": checks})
    else:
        verb = "compiled, and passed" if arguments.compile_only else "passed"
        print(f"\n{passed} of {len(faults)} checks {verb} on {backend.name}")
    return int(passed < len(faults))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _obstacle(kind: str) -> str | None:
    try:
        get_backend(kind)
    except Exception as error:  # A broken driver may raise anything, and that is the finding.
        return " ".join(str(error).split()) or type(error).__name__
    return None
