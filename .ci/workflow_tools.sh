# Sourced in the checkout's root. Installs the tools for checking .github into $tools, once.
act=0.2.87
actionlint=1.7.12
shellcheck=0.11.0 # actionlint passes over the `run:` steps without it.
zizmor=1.33.1
tools=$PWD/build/workflow-tools-$act-$actionlint-$shellcheck-$zizmor

install_from_conda_forge() {
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$tools/conda" --override-channels -c conda-forge "$@"
    return
  fi
  "$tools/bin/pip" install --quiet --disable-pip-version-check py-rattler==0.28.0
  "$tools/bin/python" - "$tools/conda" "$@" <<'PYTHON'
import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix, *packages):
    found = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(found, prefix, show_progress=False)


asyncio.run(create(*sys.argv[1:]))
PYTHON
}

if [[ ! -e $tools/complete ]]; then
  python3 -m venv --clear "$tools"
  "$tools/bin/pip" install --quiet --disable-pip-version-check "zizmor==$zizmor"
  install_from_conda_forge "act=$act" "actionlint=$actionlint" "shellcheck=$shellcheck"
  touch "$tools/complete"
fi
