#!/usr/bin/env bash
# Unpacks Debian's MIGraphX, with the C library that it needs, into a folder of its own.
# That gives the `ref` target to a machine without ROCm. Nothing else on the machine changes,
# apart from installing mmdebstrap where that is absent.
#
#   MLASSAY_MIGRAPHX_HOME   the folder; default ~/.local/share/mlassay/migraphx
#   DEBIAN_MIRROR           default: this machine's own, or else mmdebstrap's
#   DEBIAN_SUITE            default: sid
set -euo pipefail

home=${MLASSAY_MIGRAPHX_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/mlassay/migraphx}
libraries=usr/lib/x86_64-linux-gnu
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

fail() {
    echo "install_migraphx: $*" >&2
    exit 1
}

driver_version() {
    "$1/$libraries/ld-linux-x86-64.so.2" --library-path "$1/$libraries:$1/$libraries/migraphx/lib" \
        "$1/usr/bin/migraphx-driver" --version
}

install_tools() {
    local install='apt-get update -qq && apt-get install -y -qq mmdebstrap debian-archive-keyring'
    if [[ $EUID == 0 ]]; then
        sh -c "$install"
    elif sudo -n true 2> /dev/null; then
        sudo sh -c "$install"
    else
        fail "mmdebstrap is needed: sudo apt-get install mmdebstrap debian-archive-keyring"
    fi
}

unpack() {
    local mirror setting options=()
    # shellcheck disable=SC2016  # The dollar sign is apt's.
    mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
    # mmdebstrap does not inherit the settings by which apt reaches its mirror.
    while read -r setting; do
        options+=("--aptopt=$setting")
    done < <(apt-config dump | grep -iE '^Acquire::(Check-|Retries|https?::)')
    # Only unpacking, with no package scripts, so it needs neither root nor a chroot.
    [[ $EUID == 0 ]] || options+=(--mode=chrootless)
    mmdebstrap --variant=extract --include=migraphx,libmigraphx-c3 \
        --keyring="$keyring" "${options[@]}" "${DEBIAN_SUITE:-sid}" "$1" ${mirror:+"$mirror"}
    # Gigabytes of GPU kernels, which `ref` never reads, and apt's settings, which may be private.
    rm -rf "${1:?}"/{dev,etc,var} "${1:?}/$libraries"/{rocblas,hipblaslt}
}

[[ $(uname -sm) == "Linux x86_64" ]] || fail "Debian's packages are used on x86-64 Linux only"
mkdir -p "$(dirname "$home")"
exec 9> "$home.lock"
flock 9

if [[ ! -e $home ]]; then
    command -v apt-get > /dev/null || fail "this needs apt; on other systems install ROCm"
    { command -v mmdebstrap > /dev/null && [[ -f $keyring ]]; } || install_tools
    # The folder appears by one rename, so an install that is cut short never counts as done.
    draft=$home.draft
    rm -rf "$draft"
    trap 'rm -rf "$draft"' EXIT
    unpack "$draft"
    driver_version "$draft" > /dev/null || fail "the unpacked migraphx-driver does not start"
    mv "$draft" "$home"
fi
version=$(driver_version "$home") || fail "$home holds no working MIGraphX; remove it and try again"
echo "${version%%$'\n'*} in $home"
