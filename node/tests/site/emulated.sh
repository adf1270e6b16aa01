#!/usr/bin/env bash
# Runs the tests that need cgroup v2 in an emulated Debian machine that has no network: emulated.sh [SUITE]
# It needs root, mmdebstrap, e2fsprogs and qemu-system-x86.
set -euo pipefail
cd "$(dirname "$0")/../../.."
work="$(mktemp -d)"
trap 'rm -rf --one-file-system "$work"' EXIT
system="$work/system"

mapfile -t programs < <(cargo test --locked --workspace --no-run --message-format=json |
    grep -oP '"executable":"\K[^"]*/(intertie|deps/site-\w+)(?=")' | sort)
mmdebstrap --quiet --variant=apt --include=linux-image-cloud-amd64,mount,iproute2,slurmctld,slurmd,slurm-client,munge \
    "${1:-trixie}" "$system"
for program in "${programs[@]}"; do
    install -Ds "$program" "$system/$program"
done
echo "127.0.0.1 localhost emulated" >"$system/etc/hosts"
install /dev/stdin "$system/run-tests" <<END
#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin INTERTIE_TEST_CGROUP=1
hostname emulated
ip link set lo up
# Without a second address, Slurm cannot look up any name.
ip address add 127.0.0.2/8 dev lo
ln -sfn /proc/self/fd /dev/fd
mkdir -p /dev/shm
mount -t tmpfs none /dev/shm
mount -t cgroup2 none /sys/fs/cgroup
mkdir /sys/fs/cgroup/system.slice
for group in . system.slice; do echo +cpuset +cpu +memory +pids >/sys/fs/cgroup/\$group/cgroup.subtree_control; done
"${programs[0]}" --test-threads=1 real_clusters::cgroups:: the_sandbox_works_without_network_namespaces || true
echo o >/proc/sysrq-trigger
sleep 60
END
mke2fs -q -t ext4 -d "$system" "$work/disk" 8G
timeout 30m qemu-system-x86_64 -accel tcg -smp 2 -m 3G -nic none -nographic -no-reboot \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" -kernel "$system"/boot/vmlinuz-* -initrd "$system"/boot/initrd.img-* \
    -append "root=/dev/vda rw console=ttyS0 quiet panic=1 init=/run-tests" </dev/null | tee "$work/log"
grep -q "test result: .*ok.*\. 3 passed" "$work/log" && ! grep -q SKIPPED "$work/log"
