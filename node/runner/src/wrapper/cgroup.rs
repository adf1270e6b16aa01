//! Memory, CPU and process limits through control groups, version 1 or 2, beneath the daemon's own.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use intertie_protocol::{Amount, Span};
use rustix::fs::{Access, access};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::tree::{self, Process, figure};

/// The child group into which the daemon moves. Version 2 lets a group have processes or limited children, but not both.
const DAEMON_LEAF: &str = "intertie-daemon";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

/// One group in one mounted tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hierarchy {
    path: PathBuf,
    version: u8,
    controllers: Vec<String>,
}

/// The groups of one job. There are none if the daemon may not create any.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroups(Vec<Hierarchy>);

/// The most processes and threads in a job: ample for work, too few to exhaust the machine.
pub(super) fn process_limit(amount: Amount) -> u64 {
    amount.cpus.saturating_mul(256).clamp(2048, 16_384)
}

pub(super) fn memory_limit(amount: Amount) -> Option<u64> {
    (1..=i64::MAX as u64).contains(&amount.memory).then_some(amount.memory)
}

/// The groups that this process is in, each with the controllers of its tree. Version 2 names none.
fn own_groups() -> io::Result<Vec<(PathBuf, String)>> {
    let mounts = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let located = memberships.lines().filter_map(|line| {
        let (names, group) = line.split_once(':')?.1.split_once(':')?;
        Some((mounts.lines().find_map(|mount| locate(mount, names, group))?, names.to_owned()))
    });
    Ok(located.collect())
}

/// Whether the kernel has killed a process of the batch step that Slurm runs this process in. Slurm then calls the job
/// out of memory, however its script ends.
pub(super) fn step_ran_out_of_memory() -> bool {
    // A bundle asks after each member, and finding the files costs more than reading them.
    static TABLES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let of_tree = |(path, names): (PathBuf, String)| {
            let file = if names.is_empty() { "memory.events" } else { "memory.oom_control" };
            let in_step = path.ancestors().take_while(|group| group.iter().any(|name| name == "step_batch"));
            in_step.map(|group| group.join(file)).filter(|table| table.exists()).collect::<Vec<_>>()
        };
        own_groups().unwrap_or_default().into_iter().flat_map(of_tree).collect()
    });
    TABLES.iter().flat_map(fs::read_to_string).any(|table| figure(&table, "oom_kill") > Some(0))
}

/// The groups beneath which this process may limit jobs.
pub fn discover() -> io::Result<Vec<Hierarchy>> {
    let usable = own_groups()?.into_iter().filter_map(|(path, names)| {
        let (version, (path, names)) =
            if names.is_empty() { (2, delegate(path)?) } else { (1, (path, names.replace(',', " "))) };
        let wanted =
            names.split_whitespace().filter(|name| ["memory", "cpu", "cpuacct", "pids"].contains(name));
        // A kernel can have the CPU controller and no quotas.
        let quota = path.join(if version == 1 {
            "cpu.cfs_quota_us".into()
        } else {
            format!("{DAEMON_LEAF}/cpu.max")
        });
        let controllers: Vec<_> =
            wanted.filter(|name| *name != "cpu" || quota.exists()).map(str::to_owned).collect();
        let writable = access(&path, Access::WRITE_OK).is_ok();
        (writable && !controllers.is_empty()).then_some(Hierarchy { path, version, controllers })
    });
    Ok(usable.collect())
}

/// Where `group` is, if this line of `mountinfo` mounts the tree with these controllers.
fn locate(mount: &str, names: &str, group: &str) -> Option<PathBuf> {
    let (place, source) = mount.split_once(" - ")?;
    let (mut place, mut source) = (place.split(' ').skip(3), source.split(' '));
    let (root, point, kind, options) = (place.next()?, place.next()?, source.next()?, source.nth(1)?);
    let has = |name| options.split(',').any(|option| option == name);
    let matches =
        if names.is_empty() { kind == "cgroup2" } else { kind == "cgroup" && names.split(',').all(has) };
    matches.then_some(Path::new(point).join(Path::new(group).strip_prefix(root).ok()?))
}

/// Turns controllers on for the children of a version 2 group, if that group is this daemon's alone.
fn delegate(own: PathBuf) -> Option<(PathBuf, String)> {
    let in_leaf = own.ends_with(DAEMON_LEAF);
    let base = if in_leaf { own.parent()?.to_owned() } else { own };
    let read = |file| fs::read_to_string(base.join(file)).ok();
    let offered = read("cgroup.controllers")?;
    let wanted: Vec<_> =
        offered.split_whitespace().filter(|name| ["memory", "cpu", "pids"].contains(name)).collect();
    if wanted.is_empty() {
        return None;
    }
    if !in_leaf {
        // systemd could not start a service again whose own group has controllers turned on while jobs run in it. With
        // `DelegateSubgroup` it starts the daemon in the leaf.
        if base.extension().is_some_and(|kind| kind == "service")
            || read("cgroup.procs")?.trim() != std::process::id().to_string()
        {
            return None;
        }
        fs::create_dir_all(base.join(DAEMON_LEAF)).ok()?;
        write(&base.join(DAEMON_LEAF).join("cgroup.procs"), 0).ok()?;
    }
    for name in wanted {
        let _ = write(&base.join("cgroup.subtree_control"), format_args!("+{name}"));
    }
    let enabled = read("cgroup.subtree_control")?;
    Some((base, enabled))
}

/// Names the mechanism behind a controller, if there is one.
pub(super) fn describe(homes: &[Hierarchy], controller: &str) -> Option<String> {
    homes.iter().find(|home| home.has(controller)).map(|home| format!("cgroup v{}", home.version))
}

impl Cgroups {
    /// Names a job's groups without creating them, so that the claim can list them before they exist.
    pub(super) fn plan(homes: &[Hierarchy], mark: &str) -> Self {
        let child =
            |home: &Hierarchy| Hierarchy { path: home.path.join(format!("intertie-{mark}")), ..home.clone() };
        Self(homes.iter().map(child).collect())
    }

    /// Creates the groups. A process joins them by writing `0` to each of the files returned.
    pub(super) fn create(&self, amount: Amount) -> Result<Vec<File>> {
        let create = |group: &Hierarchy| {
            fs::create_dir(&group.path)?;
            group.limit(amount)?;
            // Moving one thread spares the kernel a global lock that takes milliseconds.
            let door = if group.version == 1 { "tasks" } else { "cgroup.procs" };
            File::options().write(true).open(group.path.join(door))
        };
        let named = |group: &Hierarchy| format!("cannot set up the cgroup {}", group.path.display());
        self.0.iter().map(|group| create(group).with_context(|| named(group))).collect()
    }

    /// The job's memory that no file backs, or `None` if no group counts it.
    pub(super) fn memory(&self) -> Option<u64> {
        let group = self.with("memory")?;
        let table = group.read("memory.stat")?;
        let names = if group.version == 1 { ["total_rss", "total_shmem"] } else { ["anon", "shmem"] };
        Some(names.into_iter().filter_map(|name| figure(&table, name)).sum())
    }

    pub(super) fn ran_out_of_memory(&self) -> bool {
        self.with("memory").is_some_and(|group| {
            let events = group.read(if group.version == 1 { "memory.oom_control" } else { "memory.events" });
            events.and_then(|table| figure(&table, "oom_kill")).is_some_and(|kills| kills > 0)
        })
    }

    pub(super) fn cpu_time(&self) -> Option<Span> {
        self.0.iter().find_map(|group| match group.version {
            1 => Some(Span(group.read("cpuacct.usage")?.trim().parse::<u64>().ok()? / 1_000_000)),
            _ => Some(Span(figure(&group.read("cpu.stat")?, "usage_usec")? / 1000)),
        })
    }

    /// Kills whatever is still in the groups, and removes them.
    pub(super) fn remove(&self) {
        if let Some(group) = self.with("pids") {
            // No fork may outrun the killing.
            let _ = group.set("pids.max", 0);
        }
        tree::repeat(|| self.0.iter().filter(|group| !group.try_remove()).count() == 0);
    }

    fn with(&self, controller: &str) -> Option<&Hierarchy> {
        self.0.iter().find(|group| group.has(controller))
    }
}

impl Hierarchy {
    fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|name| name == controller)
    }

    fn limit(&self, amount: Amount) -> io::Result<()> {
        if let Some(bytes) = memory_limit(amount).filter(|_| self.has("memory")) {
            // The swap files exist only where the kernel counts swap.
            if self.version == 1 {
                self.set("memory.limit_in_bytes", bytes)?;
                excuse(self.set("memory.memsw.limit_in_bytes", bytes), ErrorKind::NotFound)?;
            } else {
                self.set("memory.max", bytes)?;
                self.set("memory.oom.group", 1)?;
                excuse(self.set("memory.swap.max", 0), ErrorKind::NotFound)?;
            }
        }
        if self.has("cpu") {
            let quota = amount.cpus.clamp(1, 1 << 16) * CPU_PERIOD_MICROSECONDS;
            if self.version == 1 {
                self.set("cpu.cfs_period_us", CPU_PERIOD_MICROSECONDS)?;
                // A quota above the daemon's own is refused, and the daemon's quota then binds the job.
                excuse(self.set("cpu.cfs_quota_us", quota), ErrorKind::InvalidInput)?;
            } else {
                self.set("cpu.max", format_args!("{quota} {CPU_PERIOD_MICROSECONDS}"))?;
            }
        }
        if self.has("pids") {
            self.set("pids.max", process_limit(amount))?;
        }
        Ok(())
    }

    /// Says whether the group is gone, or can never be removed.
    fn try_remove(&self) -> bool {
        if fs::remove_dir(&self.path).is_ok() {
            return true;
        }
        // A job outside a sandbox may have made groups of its own.
        let groups = walkdir::WalkDir::new(&self.path).contents_first(true).into_iter().flatten();
        let mut busy = false;
        for group in groups.filter(|entry| entry.file_type().is_dir()) {
            if fs::remove_dir(group.path()).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
                let members = fs::read_to_string(group.path().join("cgroup.procs")).unwrap_or_default();
                members.lines().filter_map(Process::find).for_each(|member| member.signal(Signal::KILL));
                busy = true;
            }
        }
        !busy
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.path.join(file)).ok()
    }

    fn set(&self, file: &str, value: impl ToString) -> io::Result<()> {
        write(&self.path.join(file), value)
    }
}

fn write(file: &Path, value: impl ToString) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(value.to_string().as_bytes())
}

fn excuse(result: io::Result<()>, harmless: ErrorKind) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
