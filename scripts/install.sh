#!/usr/bin/env bash
# Installs the project, its extras and the build of FBGEMM that suits this machine.
# $1 is the environment's python, and $2 the release of TorchRec, such as 1.3.
set -euo pipefail
python=$1
release=${2:-1.8}
install() { "$python" -m pip install --quiet "$@"; }

# FBGEMM has TorchRec's release number, and is compiled against one release of torch.
case $release in
  1.3) torch=2.8.0 ;;
  1.4) torch=2.9.1 ;;
  1.5) torch=2.10.0 ;;
  1.6) torch=2.11.0 ;;
  1.7) torch=2.12.1 ;;
  1.8) torch=2.13.0 ;;
  1.9) torch=2.14.1 ;;
  *) echo "TORCHREC must be a release from 1.3 to 1.9, not '$release'." >&2; exit 2 ;;
esac

install --upgrade pip
install "torch==$torch" torchmetrics==1.0.3 -e '.[s3,gcs,azure,zstd,parquet,dev]'

# torchrec asks for fbgemm-gpu, which does not import without CUDA and shares its folder with fbgemm-gpu-cpu.
# So the right one is chosen here, and torchrec's other requirements are listed by hand.
if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  install "fbgemm-gpu==$release.*"
else
  install "fbgemm-gpu-cpu==$release.*"
fi
install "torch==$torch" iopath tensordict tqdm pyre-extensions
install --no-deps "torchrec==$release.*"
# The tests' servers, and the peer of the sync benchmark. Without them the tests that need a server say so and skip.
if [ ! -x .tools/bin/weed ] && command -v micromamba >/dev/null; then
  micromamba create --yes --quiet --prefix "$PWD/.tools" --override-channels -c conda-forge seaweedfs rclone ||
    echo "SeaweedFS could not be installed, so the S3 tests will be skipped." >&2
fi
if [ ! -d .tools/azurite/node_modules/azurite ] && command -v npm >/dev/null; then
  npm install --prefix .tools/azurite --ignore-scripts --no-audit --no-fund --loglevel=error azurite ||
    echo "Azurite could not be installed, so the Azure tests will be skipped." >&2
fi
"$python" -m compileall -q ckpt converters cli.py samples tests  # an editable install has no bytecode of its own
