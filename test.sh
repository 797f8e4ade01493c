#!/usr/bin/env bash
# Sets up an environment and runs the tests that are not marked `long`. Arguments go to pytest: -m "" selects all.
#   PYTHON  the interpreter (that of .python-version)      VENV  the environment (.venv)
#   EXTRAS  what to install (test,peers). With `test` alone, the comparisons with PyTorch are skipped.
set -euo pipefail
cd "$(dirname "$0")"
venv=${VENV:-.venv}
[[ -x $venv/bin/python ]] || "${PYTHON:-python$(<.python-version)}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-compile --editable ".[${EXTRAS:-test,peers}]"
unset PYTHONDONTWRITEBYTECODE  # Without bytecode, each process that a test starts would compile JAX's source again.
exec "$venv/bin/python" -m pytest --numprocesses 2 --dist loadgroup -m "not long" "$@"
