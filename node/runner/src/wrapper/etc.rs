//! A sandbox's own `/etc`. The host's names its users and holds its services' passwords, so a guest gets only the parts that
//! programs need in order to run.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// What the loader, the C library and common programs read. A `*` at the end stands for any version.
const SHOWN: &str = "alternatives ld.so.cache ld.so.conf ld.so.conf.d localtime timezone locale.alias os-release debian_version \
    protocols services mime.types magic terminfo inputrc fonts papersize xml ca-certificates crypto-policies ssl/certs \
    ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust/extracted python3* perl R groff maven/m2.conf maven/logging java* julia \
    octave.conf matplotlibrc texmf ghostscript ImageMagick* openmpi* ucx libibverbs.d OpenCL vulkan glvnd";
/// The further files that a sandbox with the machine's network is shown, so that it resolves names as the machine does.
pub(super) const SHOWN_WITH_NETWORK: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];
/// Where programs that were built from source keep their settings.
pub(super) const EMPTIED: [&str; 2] = ["/usr/etc", "/usr/local/etc"];

/// Whether a sandbox has this path, which lies in `/etc`, on every host that has it.
pub fn is_provided(path: &Path) -> bool {
    let Ok(rest) = path.strip_prefix("/etc") else { return false };
    let is_shown = |name: &str| match name.strip_suffix('*') {
        Some(start) => rest.as_os_str().as_encoded_bytes().starts_with(start.as_bytes()),
        None => rest.starts_with(name),
    };
    SHOWN.split(' ').chain(["passwd", "group", "hosts", "hostname", "nsswitch.conf"]).any(is_shown)
        || super::modules::PLACES.iter().any(|place| path == *place)
}

/// The host's files and folders that a sandbox shows at the same paths.
pub(super) fn shown(has_network: bool) -> Vec<PathBuf> {
    let (etc, mut paths) = (Path::new("/etc"), Vec::new());
    let all: Vec<_> =
        fs::read_dir(etc).into_iter().flatten().flatten().map(|entry| entry.file_name()).collect();
    for name in SHOWN.split(' ') {
        match name.strip_suffix('*') {
            Some(start) => {
                let versions =
                    all.iter().filter(|name| name.as_encoded_bytes().starts_with(start.as_bytes()));
                paths.extend(versions.map(|name| etc.join(name)));
            }
            None => paths.push(etc.join(name)),
        }
    }
    paths.extend(SHOWN_WITH_NETWORK.iter().filter(|_| has_network).map(PathBuf::from));
    paths
}

/// Writes the files that are made up, in the sandbox's new root.
pub(super) fn make_up(home: &str) -> io::Result<()> {
    // A line of `passwd` has no way to quote these characters.
    let home = if home.contains([':', '\n']) { "/" } else { home };
    fs::create_dir_all("/etc")?;
    fs::write("/etc/passwd", format!("nobody:x:65534:65534:nobody:{home}:/bin/sh\n"))?;
    fs::write("/etc/group", "nogroup:x:65534:\n")?;
    fs::write("/etc/hostname", "localhost\n")?;
    fs::write("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")?;
    fs::write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
}
