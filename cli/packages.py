"""`quench packages`: list or clear the saved packages."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from ..compile.host import default_package_folder
from ..compile.packages.store import Refused, Store, last_used, read_manifest, size_cap, size_of
from ..errors import QuenchError
from .host import host_places

_IN_USER_FOLDER = Path("__quench", "packages")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "clear"), nargs="?", default="list")
    parser.add_argument(
        "--store",
        type=Path,
        help="a store, or ComfyUI's folder or user folder (default: the Python API's store, and that of the ComfyUI in "
        "COMFYUI_PATH, around this pack or at ~/comfy/ComfyUI)",
    )


def run(args: argparse.Namespace) -> int:
    for folder in _stores(args.store):
        store = Store(folder)
        packages = store.packages()
        total = sum(map(size_of, packages))
        if args.action == "clear":
            for package in packages:
                store.remove(package)
            if store.packages():
                raise QuenchError(f"Some packages in {folder} could not be removed. Check the folder's permissions.")
            print(f"{folder}: removed {len(packages)} packages, {total / 1e6:.1f} MB")
            continue
        print(f"{folder}: {len(packages)} packages, {total / 1e6:.1f} MB of {size_cap() / 1e6:.0f} MB")
        for package in packages:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(last_used(package)))
            print(f"  {package.name}  {size_of(package) / 1e6:5.1f} MB  used {used}  {_describe(package)}")
    return 0


def _describe(package: Path) -> str:
    try:
        manifest = read_manifest(package)
    except Refused as reason:
        return f"unusable: {reason}"
    built = manifest["environment"]
    return f"{manifest['block']}, torch {built['torch']}, {built['device'][:50]}"


def _stores(given: Path | None) -> list[Path]:
    if given is not None:
        if not given.is_dir():
            raise QuenchError(f"--store: {given} is not a folder. Name ComfyUI's folder, its user folder or a store.")
        return [next((p for p in (given / "user" / _IN_USER_FOLDER, given / _IN_USER_FOLDER) if p.is_dir()), given)]
    found = [store for host in host_places() if (store := host / "user" / _IN_USER_FOLDER).is_dir()]
    return [default_package_folder(), *found[:1]]
