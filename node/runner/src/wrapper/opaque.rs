//! A `virtual` job: its machine looks exactly as large as its allocation.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::{fs, io};

use intertie_protocol::Amount;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::cgroup;

/// A lock that any user on the machine can take, and that ends with its process.
fn try_lock(name: &str) -> Option<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()
}

/// Keeps this process and all that it starts to this many CPUs. It picks the CPUs with the fewest other virtual jobs.
pub(super) fn pin(cpus: u64) -> io::Result<(usize, Vec<UnixDatagram>)> {
    let allowed = sched_getaffinity(None)?;
    let wanted = cpus.min(allowed.count().into()) as u32;
    let (mut chosen, mut locks) = (CpuSet::new(), Vec::new());
    for (layer, cpu) in (0..1024).flat_map(|layer| (0..CpuSet::MAX_CPU).map(move |cpu| (layer, cpu))) {
        if chosen.count() < wanted
            && allowed.is_set(cpu)
            && !chosen.is_set(cpu)
            && let Some(lock) = try_lock(&format!("intertie-cpu-{cpu}-{layer}"))
        {
            chosen.set(cpu);
            locks.push(lock);
        }
    }
    sched_setaffinity(None, &chosen)?;
    Ok((wanted as usize, locks))
}

/// Writes into `folder` what stands in for the kernel's description of the machine. Gives each file's name and place.
pub(super) fn describe(folder: &Path, cpus: usize, amount: Amount) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let real = fs::read_to_string("/proc/cpuinfo")?;
    let range = format!("0-{}\n", cpus - 1);
    let mut files = vec![("/proc/cpuinfo".to_owned(), real.split_inclusive("\n\n").take(cpus).collect())];
    files.extend(
        ["online", "possible", "present"]
            .map(|name| (format!("/sys/devices/system/cpu/{name}"), range.clone())),
    );
    if let Some(bytes) = cgroup::memory_limit(amount) {
        let line =
            |name: &str| format!("{name}: {} kB\n", if name.starts_with("Mem") { bytes >> 10 } else { 0 });
        let names = ["MemTotal", "MemFree", "MemAvailable", "Buffers", "Cached", "SwapTotal", "SwapFree"];
        files.push(("/proc/meminfo".into(), names.map(line).concat()));
    }
    let write = |(index, (place, text)): (usize, (String, String))| {
        let name = format!("machine-{index}");
        fs::write(folder.join(&name), text).map(|()| (name.into(), place.into()))
    };
    files.into_iter().filter(|(place, _)| Path::new(place).exists()).enumerate().map(write).collect()
}
