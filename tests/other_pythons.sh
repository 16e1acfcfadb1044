#!/bin/sh
# Installs Stoker without torch on another Python, and runs the tests that lean hardest on its dependencies.
#
#   tests/other_pythons.sh 3.10 lowest-direct    the lowest versions that pyproject.toml declares
#   tests/other_pythons.sh 3.13 highest          the first argument may also be the path of a Python
set -eu
cd "$(dirname "$0")/.."
python=$1 resolution=$2
uv=${UV:-.venv/bin/uv}
if prefix=$(pyenv prefix "$python" 2>/dev/null); then
    python=$prefix/bin/python
elif ! "$uv" python find --no-project "$python" >/dev/null 2>&1; then
    echo "SKIPPED: Python $python is not installed."
    [ "${SKIPS:-}" != fail ]
    exit
fi
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

"$uv" venv --quiet --no-python-downloads --python "$python" "$folder/env"
"$uv" pip install --quiet --python "$folder/env" --resolution "$resolution" --editable '.[otel,s3]'
"$uv" pip install --quiet --python "$folder/env" pytest pytest-timeout requests hypothesis
"$folder/env/bin/python" -X pycache_prefix="$folder/compiled" -m compileall -q src tests

SERVER_BIN="$folder/env/bin" "$folder/env/bin/pytest" -q -p no:cacheprovider --basetemp "$folder/tmp" \
    --deselect tests/e2e/test_grpc.py::test_the_descriptors_are_those_of_the_proto_files \
    tests/e2e/test_grpc.py \
    tests/e2e/test_public_surface.py \
    tests/e2e/test_request_bodies.py::test_multipart_as_other_languages_write_it \
    tests/e2e/test_serve_command.py::test_every_kind_of_target_is_served_with_the_flags \
    tests/e2e/test_torchserve_corners.py::test_one_https_port_with_no_certificate_serves_each_key_its_own_routes \
    tests/unit/store/test_unpack.py \
    tests/unit/adapters/test_tls.py \
    tests/unit/config/test_settings.py \
    tests/unit/store/test_stored_formats.py
