"""A wheel also carries the workbook, for `archlab init`. All else is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class WithWorkbook(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "archlab", "_bundled")
            shutil.rmtree(target, ignore_errors=True)
            for part in ("notebooks", "docs", "figures/reference"):
                shutil.copytree(part, target / part, ignore=shutil.ignore_patterns(".*"))


setup(cmdclass={"build_py": WithWorkbook})
