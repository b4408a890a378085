#!/usr/bin/env bash
# Runs loom over the library's concurrent code. Arguments go to the test harness.
set -euo pipefail
cd "$(dirname "$0")/.."

# The flag rebuilds every crate, so the build has a folder of its own. Only loom itself needs to be fast.
RUSTFLAGS="--cfg loom" exec cargo test --target-dir "${CARGO_TARGET_DIR:-target}/loom" \
    --config profile.dev.package.loom.opt-level=3 --package tidegate --lib -- "${@:-loom_tests::}"
