//! What a machine's system offers to the software that a job brings, and what such software needs of it. Both are told as
//! attributes of a pool, so a job whose environment could not run is refused before it is placed.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::LazyLock;

use elf::ElfStream;
use elf::endian::AnyEndian;
use intertie_protocol::Name;
use walkdir::DirEntry;

/// The system's folders of programs, each with what begins the attribute of a Python in it.
const PROGRAMS: [(&str, &str); 3] = [("/usr/bin", ""), ("/bin", ""), ("/usr/local/bin", "local-")];
const MOST_PYTHONS: usize = 8;
/// A larger table of names is not read.
const LARGEST_TABLE: u64 = 64 << 20;

/// The minor version of this machine's GNU C library.
static GLIBC: LazyLock<Option<u32>> = LazyLock::new(|| {
    let said = std::process::Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?;
    String::from_utf8_lossy(&said.stdout).trim().strip_prefix("glibc 2.")?.split('.').next()?.parse().ok()
});

fn attribute_of_glibc(minor: u32) -> Option<Name> {
    format!("glibc-2.{minor}").parse().ok()
}

/// Whether a sandbox has its host's own program at this path.
pub(crate) fn has_program(path: &Path) -> bool {
    PROGRAMS.iter().any(|(folder, _)| path.parent() == Some(Path::new(folder)))
}

/// It is `python3.11` for the program of that name, and `python3-is-3.11` for a `python3` that leads to it.
pub(crate) fn attribute_of_python(path: &Path) -> Option<Name> {
    let (_, start) = PROGRAMS.iter().find(|(folder, _)| path.parent() == Some(Path::new(folder)))?;
    let real = path.canonicalize().ok()?;
    let minor: u32 = real.file_name()?.to_str()?.strip_prefix("python3.")?.parse().ok()?;
    match path.file_name()?.to_str()? {
        name @ ("python" | "python3") => format!("{start}{name}-is-3.{minor}"),
        _ => format!("{start}python3.{minor}"),
    }
    .parse()
    .ok()
}

/// The attributes of this machine's system. They are read once, when the daemon starts.
pub(crate) static ATTRIBUTES: LazyLock<Vec<Name>> = LazyLock::new(|| {
    let names = ["python".into(), "python3".into()]
        .into_iter()
        .chain((6..40).rev().map(|minor| format!("python3.{minor}")));
    let paths =
        names.flat_map(|name| ["/usr/bin", "/usr/local/bin"].map(|folder| Path::new(folder).join(&name)));
    let pythons = paths.filter_map(|path| attribute_of_python(&path)).take(MOST_PYTHONS);
    std::env::consts::ARCH
        .parse()
        .into_iter()
        .chain(GLIBC.and_then(attribute_of_glibc))
        .chain(pythons)
        .collect()
});

/// The newest minor version of the GNU C library that a program or a library names. It is `None` for any other file.
fn glibc_of(entry: DirEntry) -> Option<u32> {
    let is_library = entry.file_name().to_string_lossy().contains(".so");
    let is_code =
        || is_library || entry.metadata().is_ok_and(|about| about.permissions().mode() & 0o111 != 0);
    let file = (entry.file_type().is_file() && is_code()).then(|| File::open(entry.path()).ok())??;
    let mut program = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
    let table = program
        .section_header_by_name(".dynstr")
        .ok()?
        .copied()
        .filter(|table| table.sh_size <= LARGEST_TABLE);
    let Some(table) = table else { return Some(0) };
    let names = program.section_data(&table).ok()?.0.split(|byte| *byte == 0);
    let minor =
        |name: &[u8]| str::from_utf8(name.strip_prefix(b"GLIBC_2.")?).ok()?.split('.').next()?.parse().ok();
    Some(names.filter_map(minor).max().unwrap_or(0))
}

/// The attributes that the programs and libraries among these files need. They run here, so they need no more than is here.
pub(crate) fn needed_by(files: impl Iterator<Item = DirEntry>) -> Vec<Name> {
    let Some(minor) = files.filter_map(glibc_of).max() else {
        return vec![];
    };
    let glibc = GLIBC.map(|here| here.min(minor)).filter(|minor| *minor > 0).and_then(attribute_of_glibc);
    std::env::consts::ARCH.parse().into_iter().chain(glibc).collect()
}
