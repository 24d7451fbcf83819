#!/usr/bin/env bash
# Installs the project, its extras and the build of FBGEMM that suits this machine. $1 is the environment's python.
set -euo pipefail
python=$1
install() { "$python" -m pip install --quiet "$@"; }

install --upgrade pip
install torch==2.13.0 -e '.[s3,gcs,azure,zstd,parquet,dev]'

# torchrec asks for fbgemm-gpu, which does not import without CUDA and shares its folder with fbgemm-gpu-cpu.
# So the right one is chosen here, and torchrec's other requirements are listed by hand.
if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  install fbgemm-gpu==1.8.0
else
  install fbgemm-gpu-cpu==1.8.0
fi
install tensordict torchmetrics==1.0.3 tqdm pyre-extensions
install --no-deps torchrec==1.8.0
# The tests' S3 server, and the peer of the sync benchmark. Without them the tests that need a server say so and skip.
if [ ! -x .tools/bin/weed ] && command -v micromamba >/dev/null; then
  micromamba create --yes --quiet --prefix "$PWD/.tools" --override-channels -c conda-forge seaweedfs rclone ||
    echo "SeaweedFS could not be installed, so the S3 tests will be skipped." >&2
fi
"$python" -m compileall -q ckpt converters cli.py  # an editable install has no bytecode of its own
