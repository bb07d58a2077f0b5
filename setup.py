"""Copies the bundle's configs and model into the wheel; everything else is in setup.cfg."""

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


setup(cmdclass={"build_py": BuildWithBundle})
