"""Prints pip constraints that pin each dependency in a pyproject.toml to its lowest version."""

import re
import sys
import tomllib
from pathlib import Path

EXTRAS = ("cascade", "bench", "webrtc", "otel")

project = tomllib.loads(Path(sys.argv[1]).read_text("utf-8"))["project"]
extras = [each for extra in EXTRAS for each in project["optional-dependencies"][extra]]
for requirement in project["dependencies"] + extras:
    floor = re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement)
    if floor is None:
        sys.exit(f"{requirement} declares no lowest version with >=.")
    print(f"{floor[1]}=={floor[2]}")
