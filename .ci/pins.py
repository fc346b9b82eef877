"""Turns pip's installation report into a file of constraints, for `make pins`."""

import json
import sys

packages = [each["metadata"] for each in json.load(sys.stdin)["install"] if not each["is_direct"]]
python = f"{sys.version_info.major}.{sys.version_info.minor}"
print(f"# Made by `make pins` from {sys.argv[1]} and setup.cfg, on Python {python}.")
print(*sorted(f"{each['name'].lower()}=={each['version'].partition('+')[0]}" for each in packages), sep="\n")
