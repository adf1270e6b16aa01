//! The GPUs of this machine, and what their drivers need to see.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

const AMD: &str = "0x1002";
/// What the drivers' libraries read to learn that the driver is loaded, and which devices there are.
const FOLDERS: [&str; 7] = [
    "/sys/module/amdgpu",
    "/sys/class/kfd",
    "/sys/devices/virtual/kfd",
    "/sys/class/drm",
    "/sys/dev/char",
    "/sys/bus/pci/devices",
    "/sys/devices/system/memory",
];

#[derive(Clone)]
pub struct Gpu {
    pub(super) device: PathBuf,
    pub(super) uuid: Option<String>,
    /// The GPU's own folder under `/sys/devices`.
    folder: Option<PathBuf>,
}

/// The entries of a folder whose names are `stem` and a number, in the order of those numbers.
fn numbered(folder: &str, stem: &str) -> Vec<PathBuf> {
    let number = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(stem)?.parse::<u32>().ok()?, entry.path()))
    };
    let mut all: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(number).collect();
    all.sort();
    all.into_iter().map(|(_, path)| path).collect()
}

fn nvidia() -> Vec<Gpu> {
    let mut all: Vec<_> = numbered("/dev", "nvidia")
        .into_iter()
        .map(|device| (None, Gpu { device, uuid: None, folder: None }))
        .collect();
    for entry in fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten() {
        let text = fs::read_to_string(entry.path().join("information")).unwrap_or_default();
        let value = |key| text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()));
        let device = PathBuf::from(format!("/dev/nvidia{}", value("Device Minor:").unwrap_or_default()));
        if let Some((address, gpu)) = all.iter_mut().find(|(_, gpu)| gpu.device == device) {
            let folder = Path::new("/sys/bus/pci/devices").join(entry.file_name()).canonicalize().ok();
            (*address, *gpu) = (Some(entry.file_name()), Gpu { device, uuid: value("GPU UUID:"), folder });
        }
    }
    // CUDA numbers them by their addresses on the bus, which need not be the order of their devices.
    all.sort_by(|one, other| one.0.cmp(&other.0));
    all.into_iter().map(|(_, gpu)| gpu).collect()
}

fn amd() -> Vec<Gpu> {
    let of = |device: PathBuf| {
        let folder =
            Path::new("/sys/class/drm").join(device.file_name()?).join("device").canonicalize().ok()?;
        let is_amds = fs::read_to_string(folder.join("vendor")).ok()?.trim() == AMD;
        is_amds.then_some(Gpu { device, uuid: None, folder: Some(folder) })
    };
    numbered("/dev/dri", "renderD")
        .into_iter()
        .filter(|_| Path::new("/dev/kfd").exists())
        .filter_map(of)
        .collect()
}

/// Returns the machine's GPUs, in the order in which their maker's libraries number them. A machine that has NVIDIA
/// GPUs is taken to compute on those alone.
pub fn all() -> Vec<Gpu> {
    Some(nvidia()).filter(|all| !all.is_empty()).unwrap_or_else(amd)
}

/// Says whether this process may use the device. A batch system's cgroup may forbid that.
pub(super) fn is_allowed(device: &Path) -> bool {
    access(device, Access::READ_OK) != Err(rustix::io::Errno::PERM)
}

/// The devices through which the parts of a GPU in MIG mode are reached.
pub(super) fn mig_capabilities() -> Vec<PathBuf> {
    numbered("/dev/nvidia-caps", "nvidia-cap")
}

/// The devices that every job with a GPU needs.
pub(super) fn of_driver() -> impl Iterator<Item = PathBuf> {
    let all = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/kfd"];
    all.into_iter().map(PathBuf::from).filter(|device| device.exists())
}

/// The folders that a job with these GPUs may read.
pub(super) fn folders(gpus: &[Gpu]) -> Vec<PathBuf> {
    let modules = fs::read_dir("/sys/module").into_iter().flatten().flatten();
    let modules = modules
        .filter(|module| module.file_name().to_string_lossy().starts_with("nvidia"))
        .map(|module| module.path());
    let own = gpus.iter().filter_map(|gpu| gpu.folder.clone());
    FOLDERS.into_iter().map(PathBuf::from).chain(modules).chain(own).collect()
}
