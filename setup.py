"""Copies the bundle's configs, model and licence into the wheel; everything else is in setup.cfg."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithBundle(build_py):
    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "tachyvox", "_bundle")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree("bundle", target, ignore=shutil.ignore_patterns("scripts", "__pycache__"))
        (target / "docs").mkdir(exist_ok=True)
        shutil.copy("LICENSE", target / "docs" / "code_license.txt")  # `tachyvox pack` hands it on with the code


setup(cmdclass={"build_py": BuildWithBundle}, include_package_data=True)  # templates too, as MANIFEST.in lists them
