//! A run on small disks. Each site gets a file system of its own, and its jobs get the sandbox. They reach the trace
//! through a named pipe, which can be written even in a folder that is shared read-only.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use intertie_protocol::Size;
use rustix::fs::{CWD, Mode};

use crate::member::Member;

/// The folder that holds what jobs share with the run.
pub(super) fn shared(dir: &Path) -> PathBuf {
    dir.join("shared")
}

/// The mount points, which are unmounted when this is dropped.
pub(super) struct Disks(Vec<PathBuf>);

impl Disks {
    /// Moves each site's folder onto a new ext4 file system of that size, in an image beside it.
    pub(super) fn mount(dir: &Path, members: &[Member], size: Size) -> Result<Self> {
        const SCRIPT: &str = r#"truncate -s "$2" "$1.image"; mkfs.ext4 -q -m 0 -b 4096 "$1.image"
            mv "$1" "$1.old"; mkdir "$1"; mount -o loop "$1.image" "$1"; cp -a "$1.old/." "$1"; rm -r "$1.old""#;
        let mut disks = Self(Vec::new());
        for member in members {
            let config = member.dir.join("site.toml");
            let share = format!("[sandbox]\nshare = [{}]", serde_json::to_string(&shared(dir))?);
            fs::write(&config, fs::read_to_string(&config)?.replace("[sandbox]", &share))?;
            disks.0.push(member.dir.clone());
            let made = Command::new("sh")
                .args(["-ec", SCRIPT, "sh"])
                .arg(&member.dir)
                .arg(size.0.to_string())
                .output()?;
            let said = String::from_utf8_lossy(&made.stderr);
            ensure!(
                made.status.success(),
                "--disk needs root, loop devices and `mkfs.ext4`: {}",
                said.trim()
            );
        }
        Ok(disks)
    }
}

/// What the sites hold is copied out first, since it is evidence.
impl Drop for Disks {
    fn drop(&mut self) {
        const SCRIPT: &str =
            r#"cp -a "$1" "$1.new"; umount --lazy "$1"; rmdir "$1"; mv "$1.new" "$1"; rm "$1.image""#;
        for place in &self.0 {
            let _ = Command::new("sh").args(["-ec", SCRIPT, "sh"]).arg(place).output();
        }
    }
}

/// Copies what jobs write to the pipe into the file `trace`, for as long as this process lives.
pub(super) fn relay_trace(dir: &Path) -> Result<()> {
    let pipe = shared(dir).join("trace");
    fs::create_dir(shared(dir))?;
    rustix::fs::mkfifoat(CWD, &pipe, Mode::empty()).context("cannot make a pipe for the trace")?;
    fs::set_permissions(&pipe, fs::Permissions::from_mode(0o666))?;
    // Open for writing too, it never ends.
    let mut from = File::options().read(true).write(true).open(pipe)?;
    let mut to = File::options().append(true).open(dir.join("trace"))?;
    std::thread::spawn(move || std::io::copy(&mut from, &mut to));
    Ok(())
}
