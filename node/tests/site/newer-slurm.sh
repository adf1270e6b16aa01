#!/usr/bin/env bash
# Runs a command with the Slurm of another Debian release in place of this machine's. It needs root.
#   newer-slurm.sh TREE COMMAND...
# TREE is a folder into which mmdebstrap has extracted that release's Slurm. Only the command sees the change.
set -euo pipefail
if [[ $1 != --inside ]]; then
    exec unshare --mount "$0" --inside "$@"
fi
tree=$2
plugins=$(cd "$tree" && echo usr/lib/*/slurm-wlm)
mount -t overlay overlay -o "lowerdir=$tree/usr:/usr" /usr
# Slurm complains of every plugin that belongs to another version.
mount --bind "$tree/$plugins" "/$plugins"
exec "${@:3}"
