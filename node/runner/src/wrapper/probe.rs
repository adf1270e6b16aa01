//! Finds out by trying whether a guest would be kept from the site's keys, store and API.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use intertie_protocol::Amount;

use super::cgroup::{self, Cgroups};
use super::sandbox::{NO_NAMESPACES, Sandbox};
use super::watch::SAMPLING;
use super::{Abilities, Host, channel, folder, process, removal, run, supervisor, tree};

const AMOUNT: Amount = Amount { cpus: 1, memory: 64 << 20, gpus: 0 };

/// Kernel settings that forbid a sandbox: the name, the value that forbids, and one that allows.
const SWITCHES: [(&str, &str, &str); 7] = [
    ("user.max_user_namespaces", "0", "15000"),
    ("user.max_mnt_namespaces", "0", "15000"),
    ("user.max_pid_namespaces", "0", "15000"),
    ("user.max_ipc_namespaces", "0", "15000"),
    ("user.max_uts_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

pub fn abilities(host: &Host, sandbox: Result<(), String>) -> Abilities {
    let by_cgroup = |controller| cgroup::describe(&host.cgroups, controller);
    let sampling = format!("sampling every {} ms", SAMPLING.as_millis());
    let means = [
        sandbox.is_ok().then(|| "pid namespace".to_owned()),
        Some("subreaper".to_owned()),
        by_cgroup("pids"),
    ];
    Abilities {
        sandbox,
        memory: by_cgroup("memory").or(Some(sampling)),
        cpu: by_cgroup("cpu"),
        processes: Some(means.into_iter().flatten().collect::<Vec<_>>().join(", ")),
    }
}

pub(crate) fn main(mark: &str) -> Result<()> {
    process::detach()?;
    let host: Host = serde_json::from_reader(io::stdin().lock())?;
    let scratch = folder::jobs(&host.site).join(format!("probe-{mark}"));
    let cgroups = Cgroups::plan(&host.cgroups, mark);
    let verdict = attempt(&host, &scratch, &cgroups).unwrap_or_else(|error| Err(format!("{error:#}")));
    tree::end_descendants();
    cgroups.remove();
    let _ = removal::remove(&scratch);
    println!("{}", serde_json::to_string(&verdict)?);
    Ok(())
}

fn attempt(host: &Host, scratch: &Path, cgroups: &Cgroups) -> Result<Result<(), String>> {
    run::create_scratch(scratch).context("cannot make a working folder in the site folder")?;
    let doors = cgroups.create(AMOUNT)?;
    let sandbox = Sandbox::new(host, scratch, AMOUNT, &Default::default(), None)?;
    let secrets = secrets(host, sandbox.view.hidden());
    let (from_job, to_probe) = channel::pair::<(), Result<(), String>>()?;
    // The remedy is looked up outside the sandbox, since a sandbox has settings of its own.
    let remedy = remedy();
    let with_remedy = |error: &anyhow::Error| format!("{error:#}; {remedy}");
    let keep: Vec<_> = doors.iter().map(File::as_raw_fd).chain([to_probe.as_fd().as_raw_fd()]).collect();
    let job = move |confined: Result<_>| {
        let ready = confined.map(drop).map_err(|error| with_remedy(&error));
        let joined =
            || supervisor::join(&doors).map_err(|error| format!("cannot join a job's cgroup: {error}"));
        to_probe.send(&ready.and_then(|()| joined()).and_then(|()| try_to_reach(&secrets)));
    };
    if let Err(error) = sandbox.fork(&keep, job) {
        return Ok(Err(if error.to_string().starts_with(NO_NAMESPACES) {
            error.to_string()
        } else {
            with_remedy(&error)
        }));
    }
    process::wait_for([from_job.as_fd()], Some(tree::PATIENCE))?;
    from_job.try_receive().ok().flatten().context("the probe job ended without an answer")
}

/// Each secret at every path by which a guest might come to it.
fn secrets(host: &Host, aliases: &[PathBuf]) -> Vec<PathBuf> {
    let mut names = Vec::from(["keys", "store", "api.sock"].map(PathBuf::from));
    for folder in ["keys", "store"] {
        let entries = fs::read_dir(host.site.join(folder)).into_iter().flatten().flatten();
        names.extend(entries.map(|entry| Path::new(folder).join(entry.file_name())));
    }
    // A link may lead out of the site folder, to somewhere that guests see.
    let mut paths: Vec<_> =
        names.iter().filter_map(|name| host.site.join(name).canonicalize().ok()).collect();
    for site in aliases.iter().chain([&host.site]) {
        paths.extend(names.iter().map(|name| site.join(name)));
    }
    paths
}

fn try_to_reach(secrets: &[PathBuf]) -> Result<(), String> {
    // A refused connection has found the socket, before the daemon listens on it.
    let connects = |path: &Path| {
        UnixStream::connect(path).map_or_else(|e| e.kind() == ErrorKind::ConnectionRefused, |_| true)
    };
    match secrets.iter().find(|path| File::open(path).is_ok() || connects(path)) {
        Some(path) => {
            Err(format!("a guest can reach {}; move it out of the folders that guests see", path.display()))
        }
        None => Ok(()),
    }
}

pub(super) fn remedy() -> String {
    let forbids = |(name, forbidding, _): &(&str, &str, &str)| {
        let setting = fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/")));
        setting.is_ok_and(|value| value.trim() == *forbidding)
    };
    match SWITCHES.into_iter().find(forbids) {
        Some((name, _, allowing)) => format!("allow user namespaces with `sysctl {name}={allowing}`"),
        None => {
            "a sandbox needs Linux 5.14 or later, and a container must allow new namespaces and a new /proc"
                .to_owned()
        }
    }
}
