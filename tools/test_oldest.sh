#!/usr/bin/env bash
# Runs the tests with the oldest version of each package that pyproject.toml allows. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/.venv/oldest # several GB, since torch comes with CUDA

python3 -m venv "$folder"
python3 - >"$folder/oldest.txt" <<'PYTHON'
import re, tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for requirement in project["dependencies"] + sum(project["optional-dependencies"].values(), []):
    print(re.sub(r">=([\d.]+).*", r"==\1", requirement))
PYTHON
grep -iE '^(minatar|minigrid|pytest|seaborn|setuptools)' tests/requirements.txt >>"$folder/oldest.txt"
"$folder/bin/pip" install --quiet -r "$folder/oldest.txt"
PATH="$folder/bin:$PATH" pytest -n 2 "$@"
