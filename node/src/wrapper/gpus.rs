//! Which GPUs a job has. The wrapper holds a lock on each, so the daemon need remember nothing.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Host, Starter, folder};

pub(super) struct Gpus(Vec<(u64, Option<File>)>);

impl Gpus {
    pub(super) fn take(host: &Host, wanted: u64) -> Result<Self> {
        let mut taken = Vec::new();
        if wanted == 0 {
            return Ok(Self(taken));
        }
        if host.starter != Starter::Daemon {
            // The batch system has chosen, and keeps the job from the others as far as it is set up to.
            let present = (0..).take_while(|index| PathBuf::from(format!("/dev/nvidia{index}")).exists());
            return Ok(Self(present.map(|index| (index, None)).collect()));
        }
        let locks = host.site.join("gpus");
        folder::create_private(&locks)?;
        // One job chooses at a time, or two could each take half of what either needs.
        let turn = File::open(&locks)?;
        turn.lock()?;
        for index in 0..host.gpus {
            let lock = File::create(locks.join(index.to_string()))?;
            match lock.try_lock() {
                Ok(()) => taken.push((index, Some(lock))),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
            if taken.len() as u64 == wanted {
                break;
            }
        }
        let free = taken.len() as u64;
        if free < wanted {
            // Released within the turn.
            taken.clear();
        }
        ensure!(free == wanted, "the job needs {wanted} GPUs and {free} are free");
        Ok(Self(taken))
    }

    pub(super) fn devices(&self) -> Vec<PathBuf> {
        let own = self.0.iter().map(|(index, _)| format!("/dev/nvidia{index}"));
        let driver = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"].map(str::to_owned);
        let all = own.chain(driver.into_iter().filter(|_| !self.0.is_empty()));
        all.map(PathBuf::from).filter(|device| device.exists()).collect()
    }

    pub(super) fn variables(&self, host: &Host, sandboxed: bool) -> Vec<(&'static str, String)> {
        if host.gpus == 0 {
            let chosen = |name| Some((name, std::env::var(name).ok()?));
            return ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().filter_map(chosen).collect();
        }
        let on_host: Vec<_> = self.0.iter().map(|(index, _)| index.to_string()).collect();
        // CUDA numbers the devices that it can open, and in a sandbox those are the job's alone.
        let renumbered: Vec<_> = (0..self.0.len()).map(|index| index.to_string()).collect();
        vec![
            ("CUDA_VISIBLE_DEVICES", if sandboxed { &renumbered } else { &on_host }.join(",")),
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
            ("INTERTIE_GPUS", on_host.join(",")),
        ]
    }
}
