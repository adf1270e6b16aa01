//! The file system that a guest sees: an empty root, and only what is listed here.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use intertie_protocol::{Image, Places, SubmitFolder};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{chdir, pivot_root};

use super::inputs::TreeSource;
use super::layers::{Lower, Opened};
use super::process::checked;
use super::space::Space;
use super::trees::Brought;
use super::{Host, etc, places, submit_folder};

pub(super) const WORK: &str = "/work";
pub(super) const TMP: &str = "/tmp";
pub(super) const SHARED_MEMORY: &str = "/dev/shm";
/// The folders within the job's scratch folder: its working folder, its temporary folder, and the home folder of a
/// job with a submit folder.
pub(super) const WRITABLE_FOLDERS: [&str; 3] = ["work", "tmp", "home"];

pub(super) const SCRATCH: &str = "/scratch";
/// Holds the stand-ins for `srun` and `scontrol`.
pub(super) const TOOLS: &str = "/run/intertie";

const SYSTEM: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/sys/devices/system/cpu"];
/// The entries at the top of an image in whose place a sandbox has its own. No link of the image can lead those astray.
const NOT_FROM_IMAGE: [&str; 6] = ["dev", "memory", "proc", "run", "sys", "tmp"];
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
pub(super) const READ_ONLY: u64 = WRITABLE | libc::MOUNT_ATTR_RDONLY;
const DEVICE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC | libc::MOUNT_ATTR_RDONLY;
pub(super) const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub(super) struct View {
    binds: Vec<Bind>,
    /// The job's home folder, its submit folder and its trees. They are attached last, at places that the job's home site has chosen.
    chosen: Vec<Bind>,
    links: Vec<(PathBuf, PathBuf)>,
    /// Every place where a bind would show the site folder.
    hidden: Vec<PathBuf>,
    /// Folders of settings within the system's folders, which appear empty.
    emptied: Vec<PathBuf>,
    /// Whether an image takes the place of the host's system.
    has_image: bool,
    input_tree: Option<Lower>,
    has_outbound: bool,
    places: Option<Places>,
}

/// What only this job sees.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) gpus: Vec<PathBuf>,
    /// Further folders of the system that the job may read, where the machine has them.
    pub(super) folders: Vec<PathBuf>,
    /// Each pair is a file in the current folder, and the place that the file covers.
    pub(super) files: Vec<(PathBuf, PathBuf)>,
    /// Whether the job keeps the wrapper's network.
    pub(super) has_network: bool,
    /// The number of the job's cluster.
    pub(super) cluster: Option<u32>,
    /// The folder that the job shares with the other jobs of its cluster.
    pub(super) scratch: Option<PathBuf>,
    pub(super) submit_folder: Option<SubmitFolder>,
    pub(super) places: Option<Places>,
    pub(super) space: Option<Space>,
    pub(super) trees: Brought,
    pub(super) input_tree: Option<Lower>,
    /// The job's end of the socket over which it hands its outbound network to the wrapper.
    pub(super) outbound: Option<std::rc::Rc<OwnedFd>>,
}

struct Bind {
    source: PathBuf,
    place: PathBuf,
    attributes: u64,
}

/// A copy of each bind's mounts, not yet attached anywhere.
pub(super) struct Gathered(Vec<OwnedFd>, Option<Opened>);

/// Refuses a shared folder that would show the site or cover what the sandbox provides.
pub fn check_share(shared: &Path, site: &Path) -> io::Result<()> {
    let real = shared.canonicalize().unwrap_or_else(|_| shared.to_owned());
    let why = if !shared.is_absolute() || shared.components().any(|part| part == Component::ParentDir) {
        "give an absolute path without `..`"
    } else if real.starts_with(site) {
        "it is inside the site folder"
    } else if ["/", WORK, TMP].iter().any(|own| shared == Path::new(own))
        || ["/proc", "/dev"].iter().any(|own| shared.starts_with(own) || real.starts_with(own))
        || real == Path::new("/")
    {
        "a guest has its own /, /work, /tmp, /proc and /dev; share a narrower folder"
    } else {
        return Ok(());
    };
    Err(io::Error::new(
        ErrorKind::InvalidInput,
        format!("cannot share {} with guests: {why}", shared.display()),
    ))
}

impl View {
    /// Lists what the sandbox will show. `work` and `tmp` are taken from the current folder, whose path the sandbox
    /// may be unable to walk.
    pub(super) fn plan(
        host: &Host,
        Extras {
            gpus,
            folders,
            files,
            scratch,
            submit_folder,
            has_network,
            trees,
            input_tree,
            outbound,
            places,
            ..
        }: &Extras,
    ) -> Result<Self> {
        let links = LINKS.iter().map(|(place, target)| (place.into(), target.into())).collect();
        let is_shared = |place: &PathBuf| host.share.iter().any(|shared| shared.starts_with(place));
        let emptied = etc::EMPTIED.iter().map(PathBuf::from).filter(|place| !is_shared(place)).collect();
        let mut view = Self {
            binds: Vec::new(),
            chosen: Vec::new(),
            links,
            hidden: Vec::new(),
            emptied,
            has_image: false,
            input_tree: input_tree.clone(),
            has_outbound: outbound.is_some(),
            places: places.clone(),
        };
        if let Some(image) = &trees.image {
            view.show_image(
                image,
                (submit_folder.is_none() && places.is_none(), scratch.is_some()),
                *has_network,
            )?;
        }
        if let Some(SubmitFolder { path, home, .. }) = submit_folder {
            let places =
                home.iter().filter(|home| *home != path).map(|home| ("home", home)).chain([("work", path)]);
            let bind = |(source, place): (&str, &String)| Bind {
                source: source.into(),
                place: place.into(),
                attributes: WRITABLE,
            };
            view.chosen = places.map(bind).collect();
        }
        // A folder cannot lie within itself.
        let taken = view
            .chosen
            .iter()
            .chain(&view.binds)
            .map(|bind| &bind.place)
            .chain(view.links.iter().map(|link| &link.0));
        let has_second_name = places.is_none() && !{ taken }.any(|place| place.starts_with(WORK));
        if has_second_name {
            view.bind("work", WORK, WRITABLE);
        } else if places.is_some() {
            view.bind("work", places::MIRROR, WRITABLE);
        }
        for (source, place) in &trees.folders {
            let within = submit_folder.as_ref().and_then(|folder| place.strip_prefix(&folder.path).ok());
            let places = within.filter(|_| has_second_name).map(|within| Path::new(WORK).join(within));
            let bind = |place| Bind { source: source.clone(), place, attributes: READ_ONLY };
            view.chosen.extend([place.clone()].into_iter().chain(places).map(bind));
        }
        view.bind("tmp", TMP, WRITABLE);
        for device in DEVICES.iter().map(Path::new).chain(gpus.iter().map(PathBuf::as_path)) {
            view.bind(device, device, DEVICE);
        }
        if Path::new("/proc/keys").exists() {
            view.bind("/dev/null", "/proc/keys", DEVICE);
        }
        if view.has_image {
            for place in SYSTEM.iter().map(Path::new).chain(folders.iter().map(PathBuf::as_path)) {
                (place.starts_with("/sys") && place.exists()).then(|| view.bind(place, place, READ_ONLY));
            }
        } else {
            view.show_system(host, folders, *has_network)?;
        }
        scratch.iter().for_each(|folder| view.bind(folder, SCRATCH, WRITABLE));
        files.iter().for_each(|(source, place)| view.bind(source, place, READ_ONLY));
        let program = super::own_program()?;
        let real = super::STAND_INS.map(|name| Path::new("/usr/bin").join(name));
        let own = super::STAND_INS.map(|name| Path::new(TOOLS).join(name));
        for place in
            own.into_iter().chain(real.into_iter().filter(|real| trees.image.is_none() && real.is_file()))
        {
            program.exists().then(|| view.bind(&program, place, READ_ONLY));
        }
        Ok(view)
    }

    fn show_system(&mut self, host: &Host, folders: &[PathBuf], has_network: bool) -> Result<()> {
        for place in SYSTEM.map(Path::new) {
            match place.canonicalize() {
                Ok(real) if real != place && real.starts_with("/usr") => {
                    self.links.push((place.into(), real))
                }
                Ok(real) => self.show(real, place, host),
                Err(_) => {}
            }
        }
        for place in etc::shown(has_network).into_iter().chain(folders.iter().cloned()) {
            if let Ok(real) = place.canonicalize() {
                self.show(real, &place, host);
            }
        }
        for place in &host.share {
            check_share(place, &host.site)?;
            let real = place.canonicalize().with_context(|| format!("cannot share {}", place.display()))?;
            self.show(real, place, host);
        }
        Ok(())
    }

    /// Shows the entries at the top of an image. A link among them is made anew, and is never followed on the host.
    fn show_image(
        &mut self,
        image: &Path,
        (needs_work, needs_scratch): (bool, bool),
        has_network: bool,
    ) -> Result<()> {
        (self.has_image, self.emptied) = (true, vec![]);
        for (count, entry) in fs::read_dir(image)?.enumerate() {
            anyhow::ensure!(count < Image::MOST_AT_TOP, "the image has too many entries at its top");
            let (entry, own) = (entry?, [(WORK, needs_work), (SCRATCH, needs_scratch)]);
            let (name, place) = (entry.file_name(), Path::new("/").join(entry.file_name()));
            if NOT_FROM_IMAGE.iter().any(|own| name == *own)
                || own.iter().any(|(own, is_needed)| *is_needed && place == Path::new(own))
            {
                continue;
            }
            match entry.file_type()?.is_symlink() {
                true => self.links.push((place, entry.path().read_link()?)),
                false => self.bind(entry.path(), place, READ_ONLY),
            }
        }
        let is_plain = |path: &Path| path.symlink_metadata().is_ok_and(|about| !about.is_symlink());
        for place in
            etc::SHOWN_WITH_NETWORK.into_iter().filter(|place| has_network && Path::new(place).exists())
        {
            (is_plain(&image.join("etc")) && is_plain(&image.join(&place[1..])))
                .then(|| self.bind(place, place, READ_ONLY));
        }
        Ok(())
    }

    /// The places where a guest would find the site folder if it were not covered.
    pub(super) fn hidden(&self) -> &[PathBuf] {
        &self.hidden
    }

    /// Copies the mounts that the sandbox will show. This first half of building the view runs in the new mount
    /// namespace, but still with the daemon's access to the host.
    pub(super) fn gather(&self) -> Result<Gathered> {
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .context("cannot make mounts private")?;
        let copy = |bind: &Bind| -> io::Result<_> {
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            let tree = mount::open_tree(CWD, &bind.source, flags | OpenTreeFlags::AT_RECURSIVE)?;
            restrict(&tree, bind.attributes, None)?;
            Ok(tree)
        };
        let named = |bind: &Bind| format!("cannot bind {}", bind.source.display());
        let mounts =
            self.binds.iter().chain(&self.chosen).map(|bind| copy(bind).with_context(|| named(bind)));
        let inputs =
            self.input_tree.as_ref().map(Lower::open).transpose().context("cannot bind the inputs")?;
        Ok(Gathered(mounts.collect::<Result<_>>()?, inputs))
    }

    /// Moves into the new root and attaches the mounts. This second half runs as the guest's user. The host's root is
    /// gone before anything is attached, so no link in a shared folder can lead a mount astray. It gives the
    /// job's tree of inputs.
    pub(super) fn enter(
        &self,
        mut gathered: Gathered,
        shared_memory: Option<u64>,
        space: Option<Space>,
    ) -> Result<Option<TreeSource>> {
        // Any folder would do as the place to build in; this one always exists.
        fresh("tmpfs", "/dev", PLAIN, c"mode=755,size=1m")?;
        chdir("/dev")?;
        let is_on_disk = space.is_none_or(|space| space.in_memory.is_none());
        let mounts = self.binds.iter().chain(&self.chosen).zip(&mut gathered.0);
        let works =
            mounts.filter(|(bind, _)| is_on_disk && bind.source == Path::new("work")).map(|(_, tree)| tree);
        let inputs = gathered.1.take().map(|inputs| inputs.lay_beneath(works.collect())).transpose()?;
        // The kernel grants a new /proc only while the old one is in sight.
        fresh("proc", "proc", PLAIN | MountFlags::NOEXEC, c"")?;
        pivot_root(".", ".").context("cannot change the root")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        chdir("/")?;

        if let Some(size) = space.and_then(|space| space.in_memory) {
            self.move_to_memory(&mut gathered, size).context("cannot keep the job's folders in memory")?;
        }
        let size = shared_memory.map_or(String::new(), |bytes| format!("size={bytes}"));
        fresh("tmpfs", SHARED_MEMORY, PLAIN, &std::ffi::CString::new(size)?)?;
        fresh("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, c"ptmxmode=666,max=64")?;
        for (place, target) in &self.links {
            symlink(target, place)?;
        }
        let home = self.chosen.first().filter(|bind| bind.attributes == WRITABLE);
        if !self.has_image {
            etc::make_up(home.and_then(|home| home.place.to_str()).unwrap_or(WORK))?;
        }
        let mut trees = gathered.0.into_iter();
        for (bind, tree) in self.binds.iter().zip(&mut trees) {
            attach(tree.into(), &bind.place)
                .with_context(|| format!("cannot mount {}", bind.place.display()))?;
        }
        if self.has_outbound {
            submit_folder::put_file("/etc/resolv.conf".as_ref(), &super::gateway::resolv_conf())
                .context("cannot name the job's resolver")?;
        }
        // UCX, which MPI libraries use, complains on standard output if it cannot list the network devices.
        fs::create_dir_all("/sys/class/net")?;
        for place in self.emptied.iter().filter(|place| place.is_dir()) {
            mount::mount("tmpfs", place, "tmpfs", PLAIN | MountFlags::RDONLY, c"mode=555")?;
        }
        for place in &self.hidden {
            match mount::mount("tmpfs", place, "tmpfs", PLAIN | MountFlags::RDONLY, c"mode=0") {
                // What cannot be reached now cannot be reached with fewer rights either.
                Ok(()) | Err(Errno::ACCESS | Errno::NOENT) => {}
                Err(error) => return Err(error).context("cannot hide the site folder"),
            }
        }
        for (bind, tree) in self.chosen.iter().zip(trees) {
            let show = || anyhow::Ok(attach(tree.into(), &submit_folder::make_room(&bind.place)?)?);
            show().with_context(|| format!("cannot show the job's folder at {}", bind.place.display()))?;
        }
        self.places.iter().try_for_each(places::show)?;
        mount::mount_remount("/", PLAIN | MountFlags::BIND | MountFlags::RDONLY, "")?;
        Ok(inputs)
    }

    /// Replaces the folders that the job may write in by folders of one new file system, which has this size.
    fn move_to_memory(&self, gathered: &mut Gathered, size: u64) -> Result<()> {
        const PLACE: &str = "/memory";
        let options = std::ffi::CString::new(format!("size={size},nr_inodes={}", size / 1024))?;
        fresh("tmpfs", PLACE, PLAIN, &options)?;
        for (bind, tree) in self.binds.iter().chain(&self.chosen).zip(&mut gathered.0) {
            if WRITABLE_FOLDERS.iter().any(|name| bind.source == Path::new(name)) {
                let folder = Path::new(PLACE).join(&bind.source);
                fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
                *tree = mount::open_tree(
                    CWD,
                    folder,
                    OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
                )?;
            }
        }
        mount::unmount(PLACE, UnmountFlags::DETACH)?;
        Ok(fs::remove_dir(PLACE)?)
    }

    fn show(&mut self, real: PathBuf, place: &Path, host: &Host) {
        let secrets = host.hidden.iter().chain([&host.site]);
        self.hidden
            .extend(secrets.flat_map(|secret| secret.strip_prefix(&real)).map(|rest| place.join(rest)));
        self.bind(real, place, READ_ONLY);
    }

    fn bind(&mut self, source: impl Into<PathBuf>, place: impl Into<PathBuf>, attributes: u64) {
        self.binds.push(Bind { source: source.into(), place: place.into(), attributes });
    }
}

fn fresh(kind: &str, place: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(place)?;
    mount::mount(kind, place, kind, flags, options).with_context(|| format!("cannot mount a new {kind}"))
}

pub(super) fn attach(tree: File, place: &Path) -> io::Result<()> {
    if tree.metadata()?.is_dir() {
        fs::create_dir_all(place)?;
    } else if !place.exists() {
        place.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(place)?;
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(tree, "", CWD, place, flags)?)
}

/// Sets mount attributes on `tree`. Unlike a remount, this reaches the mounts beneath it too. With a user namespace, the
/// owners of its files are mapped as that maps ids.
#[allow(unsafe_code)]
pub(super) fn restrict(tree: &OwnedFd, attributes: u64, owners: Option<&File>) -> io::Result<()> {
    let (maps, userns_fd) =
        owners.map_or((0, 0), |namespace| (libc::MOUNT_ATTR_IDMAP, namespace.as_raw_fd() as u64));
    let change = libc::mount_attr {
        attr_set: attributes | maps,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd,
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the path and `change` outlive the call, and the size is that of `change`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &change,
            size_of_val(&change),
        )
    };
    checked(result).map(drop)
}
