"""An editable install hides a file that a wheel would lack."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]


def test_every_file_of_the_package_is_listed_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    listed = set()
    for package in settings["packages"]:
        folder = ROOT / settings["package-dir"].get(package, package.replace(".", "/"))
        for pattern in ("*.py", *settings["package-data"].get(package, ())):
            listed.update(folder.glob(pattern))
    files = (path for path in (ROOT / "gradcheck_cli").rglob("*") if path.is_file())
    needed = {path for path in files if path.suffix not in (".pyc", ".pyi") and not path.name.startswith(".")}
    assert needed - listed == set()
