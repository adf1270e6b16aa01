//! Which GPUs a job has. The wrapper holds a lock on each, so the daemon need remember nothing.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Host, folder};

pub(super) struct Gpus(Vec<(u64, File)>);

impl Gpus {
    pub(super) fn take(host: &Host, wanted: u64) -> Result<Self> {
        let mut taken = Vec::new();
        if wanted == 0 {
            return Ok(Self(taken));
        }
        let locks = host.site.join("gpus");
        folder::create_private(&locks)?;
        // One job chooses at a time, or two could each take half of what either needs.
        let turn = File::open(&locks)?;
        turn.lock()?;
        for index in 0..host.gpus {
            let lock = File::create(locks.join(index.to_string()))?;
            match lock.try_lock() {
                Ok(()) => taken.push((index, lock)),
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

    pub(super) fn variables(&self, sandboxed: bool) -> [(&'static str, String); 3] {
        let on_host: Vec<_> = self.0.iter().map(|(index, _)| index.to_string()).collect();
        // CUDA numbers the devices that it can open, and in a sandbox those are the job's alone.
        let renumbered: Vec<_> = (0..self.0.len()).map(|index| index.to_string()).collect();
        [
            ("CUDA_VISIBLE_DEVICES", if sandboxed { &renumbered } else { &on_host }.join(",")),
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
            ("INTERTIE_GPUS", on_host.join(",")),
        ]
    }
}
