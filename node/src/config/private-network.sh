#!/bin/sh
# A hook for a profile: a private network and a scratch folder. It needs root and iproute2.
#
#   private-network up [INTERFACE]    private-network down
#
# The cluster gets a network namespace with a bridge, which has the addresses of the resource `addresses`.
# With an interface, a VXLAN with the id of the resource `vlan` joins the bridge to other machines.
set -eu
inside() { ip -netns "$INTERTIE_CLUSTER" "$@"; }

case "${1-}" in
up)
    ip netns add "$INTERTIE_CLUSTER"
    inside link set lo up
    inside link add cluster up type bridge
    for address in $INTERTIE_RESOURCE_ADDRESSES; do
        echo "address add $address/$INTERTIE_RESOURCE_ADDRESSES_PREFIX dev cluster"
    done | inside -batch -
    if [ $# -gt 1 ]; then
        ip link add overlay netns "$INTERTIE_CLUSTER" \
            type vxlan id "$INTERTIE_RESOURCE_VLAN" group 239.77.0.1 dev "$2" dstport 4789
        inside link set overlay master cluster up
    fi
    if [ -n "${INTERTIE_SCRATCH-}" ]; then
        (umask 077 && mkdir -p "$INTERTIE_SCRATCH")
        chmod 777 "$INTERTIE_SCRATCH"
    fi
    ;;
down)
    # It may follow a set-up that has failed halfway, or itself.
    if [ -e "/run/netns/$INTERTIE_CLUSTER" ]; then
        # The kernel would free the VXLAN's id only some time after the namespace has gone.
        if inside link show overlay >/dev/null 2>&1; then inside link delete overlay; fi
        ip netns delete "$INTERTIE_CLUSTER"
    fi
    if [ -n "${INTERTIE_SCRATCH-}" ]; then rm -rf --one-file-system "$INTERTIE_SCRATCH"; fi
    ;;
*)
    echo "usage: private-network up [INTERFACE] | down" >&2
    exit 2
    ;;
esac
