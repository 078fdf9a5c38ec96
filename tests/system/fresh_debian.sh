#!/usr/bin/env bash
# Runs the README's two commands on this checkout's HEAD in a new minimal Debian: the demo as a user
# with sudo, and the tests as root. Needs root, debootstrap and this machine's apt sources.
#     fresh_debian.sh [SUITE [MIRROR]]
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

debootstrap --variant=minbase --include=sudo,ca-certificates "${1-bookworm}" "$root" ${2:+"$2"} >/dev/null
cp /etc/hosts /etc/resolv.conf "$root/etc/"
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
git archive --prefix=tessera/ HEAD | tar x -C "$root"

# The mounts belong to a namespace of their own, and end with it.
# shellcheck disable=SC2016
unshare --mount bash -euc '
    mount --bind "$1" "$1"
    for folder in proc sys dev; do mount --rbind "/$folder" "$1/$folder"; done
    inside=(env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin chroot "$1")
    "${inside[@]}" useradd --create-home user
    "${inside[@]}" chown -R user /tessera
    echo "user ALL=(ALL) NOPASSWD: ALL" >"$1/etc/sudoers.d/user"
    "${inside[@]}" su user -c "/tessera/run demo"
    "${inside[@]}" /tessera/run test' bash "$root"
