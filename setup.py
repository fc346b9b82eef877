"""Ships the start-up file. The metadata is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Python runs these files in sorted order, so this one follows an editable install's "__editable__*.pth".
STARTUP_FILE = "dsdecouple.pth"


class BuildWithStartupFile(build_py):
    """Puts the start-up file at the root of the wheel, from where it goes to site-packages."""

    def run(self) -> None:
        super().run()
        # An editable wheel is packed from the install directory, and the build directory is thrown away.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file(STARTUP_FILE, str(Path(root, STARTUP_FILE)))


setup(cmdclass={"build_py": BuildWithStartupFile})
