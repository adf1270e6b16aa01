//! Shows a job's working folder at the paths within its image that the job has named.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use intertie_protocol::Places;
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use super::submit_folder::{cover, make_folder};
use super::view::attach;

/// Where such a job's whole working folder is.
pub(super) const MIRROR: &str = "/run/intertie/files";

fn mirrored(path: &Path) -> PathBuf {
    Path::new(MIRROR).join(path.strip_prefix("/").unwrap_or(path))
}

/// The image's own links may lead anywhere, so a path is checked again once they have been followed.
fn checked(path: &Path) -> Result<PathBuf> {
    let existing = path.ancestors().find(|above| above.exists()).unwrap_or(Path::new("/"));
    let real = existing.canonicalize()?.join(path.strip_prefix(existing)?);
    Places::check_path(&real)?;
    Ok(real)
}

#[derive(Default)]
struct Shown(Vec<PathBuf>);

impl Shown {
    fn bind(&mut self, folder: &Path) -> Result<()> {
        let real = checked(folder)?;
        fs::create_dir_all(mirrored(folder))?;
        make_folder(&real)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        attach(open_tree(CWD, mirrored(folder), flags)?.into(), &real)?;
        self.0.push(folder.into());
        Ok(())
    }

    /// Gives the job this folder if that hides nothing of the image, and says whether it has it.
    fn add(&mut self, folder: &Path) -> Result<bool> {
        if !self.0.iter().any(|shown| folder.starts_with(shown)) {
            let is_unused = |above: &&Path| {
                above.read_dir().map_or_else(|_| !above.exists(), |mut entries| entries.next().is_none())
            };
            let Some(outermost) = folder.ancestors().filter(is_unused).last() else { return Ok(false) };
            self.bind(outermost)?;
        }
        fs::create_dir_all(mirrored(folder))?;
        Ok(true)
    }
}

/// Runs within the new root, while it can still be written.
pub(super) fn show(places: &Places) -> Result<()> {
    let named = |path: &Path| format!("cannot give the job {}", path.display());
    let (mut shown, mut linked) = (Shown::default(), BTreeMap::<&Path, Vec<&OsStr>>::new());
    let mut folders: Vec<_> = places.folders.iter().map(Path::new).collect();
    folders.sort();
    for folder in folders {
        let mut add = || if shown.add(folder)? { Ok(()) } else { shown.bind(folder) };
        add().with_context(|| named(folder))?;
    }
    for folder in places.spare_folders.iter().map(Path::new) {
        shown.add(folder).with_context(|| named(folder))?;
    }
    for file in places.files.iter().map(Path::new) {
        let (folder, name) = file.parent().zip(file.file_name()).with_context(|| named(file))?;
        if !shown.add(folder).with_context(|| named(file))? {
            checked(file).with_context(|| named(file))?;
            linked.entry(folder).or_default().push(name);
        }
    }
    for (folder, names) in linked {
        fs::create_dir_all(mirrored(folder))?;
        let link =
            || names.iter().try_for_each(|name| symlink(mirrored(folder).join(name), folder.join(name)));
        // The root is the sandbox's own, and every other folder is read-only.
        let made =
            if folder.parent().is_none() { link().map_err(Into::into) } else { cover(folder, &names, link) };
        made.with_context(|| format!("cannot give the job its files in {}", folder.display()))?;
    }
    Ok(())
}

/// Opens the files that stand for the command's standard input, output and error.
pub(super) fn open_streams([stdin, stdout, stderr]: &[Option<String>; 3]) -> io::Result<[Option<File>; 3]> {
    let open = |path: &Option<String>, how: fn(&str) -> io::Result<File>| {
        let named =
            |path| how(path).map_err(|error| io::Error::other(format!("cannot open {path}: {error}")));
        path.as_deref().map(named).transpose()
    };
    let (input, output) = (open(stdin, |path| File::open(path))?, open(stdout, |path| File::create(path))?);
    let error = open(stderr, |path| File::create(path))?;
    let inode = |file: &Option<File>| file.as_ref().and_then(|file| Some(file.metadata().ok()?.ino()));
    // Two streams into one file must share their position in it.
    let error = if inode(&error) == inode(&output) {
        output.as_ref().map(File::try_clone).transpose()?
    } else {
        error
    };
    Ok([input, output, error])
}
