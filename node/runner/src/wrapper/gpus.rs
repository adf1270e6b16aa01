//! Which GPUs a job has. A batch system chooses them itself. Without one the wrapper holds a lock on each, so the daemon
//! need remember nothing.

pub mod devices;

use std::env;
use std::fs::{File, TryLockError};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::devices::{Gpu, is_allowed};
use super::{Host, Starter, folder};

/// Each of these variables, if it is set, lists the job's GPUs.
pub(super) const LISTS: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

#[derive(Default)]
pub(super) struct Gpus {
    /// The job's GPUs, as far as this machine really has them.
    own: Vec<Gpu>,
    /// The devices of the job's MIG instances, which are parts of GPUs.
    mig: Vec<PathBuf>,
    /// The lock on each of the job's GPUs, with the GPU's index.
    locks: Vec<(u64, File)>,
}

/// The GPU that a batch system means by a number, or by the beginning of a UUID.
fn named<'a>(all: &'a [Gpu], name: &str) -> Option<&'a Gpu> {
    match name.trim_start_matches("CUDA").parse::<usize>() {
        Ok(index) => all.get(index),
        Err(_) => all
            .iter()
            .find(|gpu| !name.is_empty() && gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(name))),
    }
}

impl Gpus {
    pub(super) fn take(host: &Host, wanted: u64, is_sandboxed: bool) -> Result<Self> {
        match host.starter {
            _ if wanted == 0 => Ok(Self::default()),
            Starter::Daemon => Self::lock(host, wanted),
            _ if is_sandboxed => Self::as_chosen(wanted),
            _ => Ok(Self::default()),
        }
    }

    /// Returns the GPUs that the batch system has given to the job. The job's cgroup for devices, if it has one, is
    /// the best source for that.
    fn as_chosen(wanted: u64) -> Result<Self> {
        let (all, visible) =
            (devices::all(), LISTS.into_iter().find_map(|name| env::var(name).ok()).unwrap_or_default());
        let allowed: Vec<_> = all.iter().filter(|gpu| is_allowed(&gpu.device)).cloned().collect();
        if visible.contains("MIG-") {
            let (mig, others): (Vec<_>, Vec<_>) =
                devices::mig_capabilities().into_iter().partition(|one| is_allowed(one));
            ensure!(
                !others.is_empty() || allowed.len() < all.len(),
                "the site cannot tell which MIG devices are the job's; its batch system must constrain devices"
            );
            return Ok(Self { own: allowed, mig, locks: vec![] });
        }
        if allowed.len() as u64 <= wanted {
            return Ok(Self { own: allowed, ..Self::default() });
        }
        let names = env::var("SLURM_JOB_GPUS").unwrap_or(visible);
        let own: Vec<_> = names
            .split(',')
            .filter_map(|name| named(&all, name.trim()))
            .filter(|gpu| is_allowed(&gpu.device))
            .take(wanted as usize)
            .cloned()
            .collect();
        ensure!(
            own.len() as u64 == wanted,
            "the batch system has not said which of the node's GPUs are the job's"
        );
        Ok(Self { own, ..Self::default() })
    }

    fn lock(host: &Host, wanted: u64) -> Result<Self> {
        let (folder, mut locks) = (host.site.join("gpus"), Vec::new());
        folder::create_private(&folder)?;
        // One job chooses at a time, or two could each take half of what either needs.
        let turn = File::open(&folder)?;
        turn.lock()?;
        for index in 0..host.gpus {
            let lock = File::create(folder.join(index.to_string()))?;
            match lock.try_lock() {
                Ok(()) => locks.push((index, lock)),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
            if locks.len() as u64 == wanted {
                break;
            }
        }
        let free = locks.len() as u64;
        if free < wanted {
            // The locks are released before this job's turn ends, so that the next job finds them free.
            locks.clear();
        }
        ensure!(free == wanted, "the job needs {wanted} GPUs and {free} are free");
        let all = devices::all();
        let own = locks.iter().filter_map(|(index, _)| all.get(*index as usize)).cloned().collect();
        Ok(Self { own, mig: vec![], locks })
    }

    pub(super) fn devices(&self) -> Vec<PathBuf> {
        let driver = devices::of_driver().filter(|_| !self.own.is_empty());
        self.own.iter().map(|gpu| gpu.device.clone()).chain(self.mig.clone()).chain(driver).collect()
    }

    pub(super) fn folders(&self) -> Vec<PathBuf> {
        if self.own.is_empty() { vec![] } else { devices::folders(&self.own) }
    }

    pub(super) fn variables(&self, host: &Host, is_sandboxed: bool) -> Vec<(&'static str, String)> {
        // A library numbers the devices that it can open, and in a sandbox those are the job's alone.
        let renumbered = |count| (0..count).map(|index| index.to_string()).collect::<Vec<_>>().join(",");
        if host.gpus == 0 {
            let is_renumbered = !self.own.is_empty() && self.mig.is_empty();
            let value = |chosen| if is_renumbered { renumbered(self.own.len()) } else { chosen };
            return LISTS.into_iter().filter_map(|name| Some((name, value(env::var(name).ok()?)))).collect();
        }
        let on_host = self.locks.iter().map(|(index, _)| index.to_string()).collect::<Vec<_>>().join(",");
        let seen = if is_sandboxed { renumbered(self.locks.len()) } else { on_host.clone() };
        let is_amds = self.own.iter().any(|gpu| gpu.device.starts_with("/dev/dri"));
        vec![
            (LISTS[usize::from(is_amds)], seen),
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
            ("INTERTIE_GPUS", on_host),
        ]
    }
}
