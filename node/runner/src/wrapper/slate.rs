//! Gives each member of a bundle the clean state that a job of its own would have. What a member has left behind is removed
//! if that is cheap. Anything else is only noticed, and then no further member runs in this place.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags, fchmod, fcntl_setfl, flistxattr, openat2};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::layers::{Bare, Layers};
use super::removal;
use crate::order::Order;

/// The tables of a sandbox's System V objects. Each has a heading, and a line for each object.
const IPC_TABLES: [&str; 3] = ["/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg"];

/// The state before the first member.
pub(super) struct Slate<'a> {
    folders: Vec<Kept>,
    /// The working folder with its layers, if it has those. It is then none of the `folders`.
    layered: Option<(&'a Path, &'a Layers, Bare)>,
    ipc_tables: Vec<File>,
    /// The counts of the sockets in the sandbox's network, if it has one to itself.
    sockets: Option<File>,
}

/// A folder that stays. It is one that a job may write in, or one within it that leads to a mount.
struct Kept {
    path: PathBuf,
    folder: File,
    about: Metadata,
    attributes: Option<usize>,
    entries: Vec<CString>,
}

impl<'a> Slate<'a> {
    /// Notes the present state. `writable` are the job's own folders, which hold nothing of the job yet.
    pub(super) fn note(
        order: &Order,
        mut writable: Vec<PathBuf>,
        layered: Option<(&'a Path, &'a Layers)>,
    ) -> io::Result<Self> {
        writable.retain(|path| layered.is_none_or(|(work, _)| work != path));
        let layered =
            layered.map(|(work, layers)| layers.note().map(|bare| (work, layers, bare))).transpose()?;
        let mut folders = Vec::new();
        while let Some(path) = writable.pop() {
            let (folder, mut entries) = (File::open(&path)?, Vec::new());
            removal::each_entry(&folder, |name| {
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                match openat2(&folder, name, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
                    Ok(_) => writable.push(path.join(OsStr::from_bytes(name.to_bytes()))),
                    Err(Errno::XDEV | Errno::NOTDIR) => {}
                    Err(error) => return Err(error),
                }
                entries.push(name.to_owned());
                Ok(())
            })?;
            let (about, attributes) = (folder.metadata()?, attributes(&folder));
            folders.push(Kept { path, folder, about, attributes, entries });
        }
        let ipc_tables = IPC_TABLES.iter().filter(|_| order.sandbox).flat_map(File::open).collect();
        // A sandbox that could not have a network of its own is refused every IP socket.
        let has_own_network = order.sandbox
            && !order.shares_network()
            && rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).is_ok();
        let sockets = File::open("/proc/net/sockstat").ok().filter(|_| has_own_network);
        Ok(Self { folders, layered, ipc_tables, sockets })
    }

    /// Restores the noted state, or says why it cannot. The last member's processes must be gone.
    pub(super) fn wipe(&self, pipes: [&PipeWriter; 2]) -> Result<()> {
        for table in &self.ipc_tables {
            ensure!(start_of(table)?.lines().count() <= 1, "a System V object was left behind");
        }
        if let Some(counts) = &self.sockets {
            // A closed connection keeps its port for a minute, and a later member might want to listen there.
            let counts = start_of(counts)?;
            let waiting = counts.split_whitespace().skip_while(|word| *word != "tw").nth(1);
            ensure!(waiting.is_none_or(|count| count == "0"), "a closed connection still holds its port");
        }
        // Every member writes to the same pipes, and some programs make theirs non-blocking.
        for pipe in pipes {
            fcntl_setfl(pipe, OFlags::empty())?;
            fchmod(pipe, Mode::RUSR | Mode::WUSR)?;
        }
        // One folder may lie within another, so all are opened up before any is looked for by its path.
        self.folders.iter().try_for_each(Kept::restore_mode)?;
        self.folders.iter().try_for_each(Kept::empty)?;
        self.layered.as_ref().map_or(Ok(()), |(work, layers, bare)| layers.wipe(bare, work))
    }
}

impl Kept {
    fn restore_mode(&self) -> io::Result<()> {
        if self.folder.metadata()?.mode() != self.about.mode() {
            self.folder.set_permissions(Permissions::from_mode(self.about.mode()))?;
        }
        Ok(())
    }

    fn empty(&self) -> Result<()> {
        let identity = |about: &Metadata| (about.dev(), about.ino(), about.uid(), about.gid());
        let is_same = fs::metadata(&self.path).is_ok_and(|about| identity(&about) == identity(&self.about));
        ensure!(
            is_same && attributes(&self.folder) == self.attributes,
            "one of the job's folders was altered"
        );
        // A listing may skip entries while others are removed, so it is repeated until it finds nothing.
        loop {
            let mut is_clean = true;
            removal::each_entry(&self.folder, |name| {
                if self.entries.iter().any(|kept| **kept == *name) {
                    return Ok(());
                }
                is_clean = false;
                removal::remove_entry(self.folder.as_fd(), name)
            })?;
            if is_clean {
                return Ok(());
            }
        }
    }
}

/// Returns the bytes that the names of a folder's extended attributes take. Its access control lists are among those.
fn attributes(folder: &File) -> Option<usize> {
    flistxattr(folder, &mut [0u8; 0]).ok()
}

/// Reads the first lines of one of the kernel's tables afresh.
fn start_of(table: &File) -> io::Result<String> {
    let mut bytes = [0; 512];
    let length = table.read_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).into_owned())
}
