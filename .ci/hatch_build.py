"""The checkout is flat and the wheel has one top-level name, so this prefixes every import of a sibling."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "flowtts_grpo"
FOLDERS = ["backbones", "demo", "plumbing"]


class Prefix(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = TemporaryDirectory()
        root, package = Path(self.root), Path(self.staging.name)
        build_data["force_include"][str(package)] = PACKAGE
        init = (root / ".ci/package_init.py").read_text("utf-8") + f"__version__ = {self.metadata.version!r}\n"
        if version == "editable":  # point at the checkout, where the files import each other by their flat names
            pointer = f"import sys\n\n__path__ = [{self.root!r}]\nsys.path[:0] = __path__\n"
            (package / "__init__.py").write_text(pointer + init, "utf-8")
            return
        modules = list(root.glob("*.py"))
        names = "|".join([module.stem for module in modules] + FOLDERS)
        sibling = re.compile(rf"^( *from )(?=(?:{names})(?:\.\w+)* import )", re.MULTILINE)
        (package / "__init__.py").write_text(sibling.sub(rf"\1{PACKAGE}.", init), "utf-8")
        for source in modules + [path for folder in FOLDERS for path in (root / folder).rglob("[!.]*")]:
            if source.is_file() and source.suffix != ".pyc":
                content, target = source.read_bytes(), package / source.relative_to(root)
                if source.suffix == ".py":
                    content = sibling.sub(rf"\1{PACKAGE}.", content.decode()).encode()
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
