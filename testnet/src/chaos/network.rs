//! A network namespace for each site, and one for a router that joins them and drops packets.
//!
//! They have no names and no link to the host's network. Only open files and the daemons keep them alive, so the
//! kernel removes them however this program ends.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::plan::Weather;

const ROUTER: &str = "echo 1 > /proc/sys/net/ipv4/ip_forward
    nft 'add table ip chaos; add counter ip chaos dropped
        add chain ip chaos weather { type filter hook forward priority 0; }'";

pub(super) struct Network {
    router: Namespace,
    sites: Vec<Namespace>,
}

struct Namespace(File);

pub(super) fn address(site: usize) -> String {
    format!("10.77.{site}.2")
}

impl Namespace {
    fn new() -> Result<Self> {
        let mut holder = Command::new("unshare")
            .args(["--net", "cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot run `unshare`")?;
        // Only once `cat` echoes is the process sure to have left the host's network.
        let mut open = || {
            holder.stdin.as_mut()?.write_all(b"\n").ok()?;
            holder.stdout.as_mut()?.read_exact(&mut [0]).ok()?;
            File::open(format!("/proc/{}/ns/net", holder.id())).ok()
        };
        let file = open();
        holder.wait()?;
        file.map(Self).context("`unshare --net` is refused")
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path())).arg(program);
        command
    }

    fn run(&self, script: &str) -> Result<String> {
        let output =
            self.command("sh".as_ref()).args(["-ec", script]).output().context("cannot run `nsenter`")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8(output.stdout)?)
    }
}

impl Network {
    pub(super) fn build(count: usize) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "they need root");
        let router = Namespace::new()?;
        router.run(ROUTER)?;
        let attach = |n| {
            let site = Namespace::new()?;
            router.run(&format!(
                "ip link add name site{n} type veth peer name uplink netns {}
                ip address add 10.77.{n}.1/24 dev site{n}; ip link set dev site{n} up",
                site.path()
            ))?;
            site.run(&format!(
                "ip address add {}/24 dev uplink; ip link set dev uplink up; ip link set dev lo up
                ip route add default via 10.77.{n}.1",
                address(n)
            ))?;
            Ok(site)
        };
        Ok(Self { sites: (0..count).map(attach).collect::<Result<_>>()?, router })
    }

    /// The program takes over the process, so its id is the child's.
    pub(super) fn command(&self, site: usize, program: &Path) -> Command {
        self.sites[site].command(program)
    }

    pub(super) fn set(&self, weather: &Weather) -> Result<()> {
        let matches = match weather {
            Weather::Clear => vec![],
            Weather::Loss { percent } => vec![format!("numgen random mod 100 < {percent}")],
            Weather::Partition { side, one_way } => {
                let side = side.iter().copied().map(address).collect::<Vec<_>>().join(", ");
                let ways =
                    [("saddr", "daddr"), ("daddr", "saddr")].into_iter().take(if *one_way { 1 } else { 2 });
                ways.map(|(near, far)| format!("ip {near} {{ {side} }} ip {far} != {{ {side} }}")).collect()
            }
        };
        let rule = |packets| format!("; add rule ip chaos weather {packets} counter name dropped drop");
        let rules: String = matches.iter().map(rule).collect();
        self.router.run(&format!("nft 'flush chain ip chaos weather{rules}'")).map(drop)
    }

    pub(super) fn dropped_packets(&self) -> Result<u64> {
        let listing = self.router.run("nft list counter ip chaos dropped")?;
        let count = listing.split_whitespace().skip_while(|word| *word != "packets").nth(1);
        Ok(count.context("`nft` shows no count of packets")?.parse()?)
    }
}
