#!/usr/bin/env bash
# Builds the image oci:image:one in the current folder, from this machine's bash and core utilities.
# Each argument is a program, or a folder whose programs and libraries the image must be able to run.
set -euo pipefail

mkdir -p root/{usr/bin,app,home,tmp}
ln -s usr/bin root/bin
echo "from the image" >root/app/note
programs=(bash sh cat chmod cp cut date dirname env find grep head ln ls mkdir mkfifo mktemp mv rm seq sleep sort sync tee touch tr wc xargs)
for name in "${programs[@]}"; do cp -L "$(type -P "$name")" root/usr/bin; done
printf '#!/bin/sh\necho "python of the image"\n' | install /dev/stdin root/usr/bin/python
{ find root/usr/bin "$@" -type f \( -name '*.so*' -o -path '*/bin/*' \) -exec ldd {} + 2>/dev/null || true; } |
    grep -oE '[[:space:]]/(usr/)?lib[^ ]+' | sort -u | xargs cp -L --parents -t root
umoci init --layout image
umoci new --image image:one
umoci insert --rootless --image image:one root /
umoci config --image image:one --config.env COLOUR=green --config.env PATH=/usr/bin
rm -rf root
