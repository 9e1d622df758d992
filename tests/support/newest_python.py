"""Prints the path of the newest Python that is installed: on the PATH, by pyenv or by uv."""

import os
import re
import subprocess
import sys
from pathlib import Path

pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
uv = Path.home() / ".local" / "share" / "uv" / "python"
folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin"), *uv.glob("*/bin")]
found = [x for folder in folders for x in folder.glob("python3.*") if x.suffix[1:].isdigit()]
for path in sorted(found, key=lambda x: int(x.suffix[1:]), reverse=True):
    # pyenv's stand-ins fail unless their version is the chosen one.
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    if re.fullmatch(r"Python [0-9.]+\n", said):  # and it is no pre-release
        print(path)
        break
else:
    print(sys.executable)
