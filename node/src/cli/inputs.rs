//! The files that travel with a portable job: which they are, and the tree or the archive that holds them.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use intertie_host::paths::beneath;
use intertie_jobfile::Input;
use intertie_protocol::Size;
use intertie_runner::selection::is_hidden;
use intertie_runner::tarball::{Item, Kind};
use intertie_trees::{Described, Describer, Memo};
use walkdir::{DirEntry, WalkDir};

const IGNORE_FILE: &str = ".intertieignore";
pub(super) const MOST_FILES: usize = 1_000_000;
/// The limits for a submit folder that travels without having been named.
const LARGEST_FOLDER: u64 = 1 << 30;
const MOST_IN_FOLDER: usize = 100_000;

/// What is to be sent.
pub(super) struct Wanted<'a> {
    /// Whether the submit folder travels although no flag names it.
    pub(super) takes_folder: bool,
    pub(super) named: &'a [PathBuf],
    /// What a job file brings along.
    pub(super) staged: &'a [Input],
    /// The folder of the site's keys, which never travel.
    pub(super) keys: &'a Path,
    /// The places in the working folder where the job sees a folder of `--with`.
    pub(super) covered: &'a [PathBuf],
}

/// The inputs, by their name in the working folder, each with the path that it has here.
#[derive(Default)]
pub(super) struct Inputs {
    pub(super) files: BTreeMap<PathBuf, (PathBuf, Metadata)>,
    /// The hidden entries that a `!` line of `.intertieignore` names.
    pub(super) unhidden: Vec<PathBuf>,
    staged: Vec<Input>,
}

struct Gatherer {
    inputs: Inputs,
    ignored: Gitignore,
    /// The device and inode of each of the site's keys.
    secrets: Vec<(u64, u64)>,
    covered: Vec<PathBuf>,
}

fn identity(about: &Metadata) -> (u64, u64) {
    (about.dev(), about.ino())
}

/// The device and inode of a folder and of all that it holds.
pub(super) fn identities_in(folder: &Path) -> Vec<(u64, u64)> {
    WalkDir::new(folder)
        .into_iter()
        .flatten()
        .flat_map(|entry| entry.metadata())
        .map(|about| identity(&about))
        .collect()
}

fn read_ignore_file() -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new("");
    if Path::new(IGNORE_FILE).exists() {
        let text = intertie_jobfile::read_text(Path::new(IGNORE_FILE))
            .with_context(|| format!("cannot read {IGNORE_FILE}"))?;
        for (number, line) in (1..).zip(text.lines()) {
            builder.add_line(None, line).with_context(|| format!("{IGNORE_FILE}:{number}"))?;
        }
    }
    builder.build().context(IGNORE_FILE)
}

/// A path beneath the submit folder keeps its place, so that a command works as it does here. Any other keeps its
/// last part.
pub(super) fn place_of(path: &Path) -> Result<PathBuf> {
    let within = || Some(path.strip_prefix(std::env::current_dir().ok()?).ok()?.to_owned());
    let known = beneath(path).or_else(|| beneath(&within()?)).or_else(|| path.file_name().map(PathBuf::from));
    known.map_or_else(|| Ok(path.canonicalize()?.file_name().context("it has no name")?.into()), Ok)
}

fn is_site_folder(path: &Path) -> bool {
    path.join("site.toml").exists() && path.join("keys").symlink_metadata().is_ok()
}

impl Gatherer {
    /// Only the submit folder as a whole leaves hidden entries out. A folder that is named travels with all of them.
    fn is_wanted(&mut self, entry: &DirEntry, place: &Path, is_whole_folder: bool) -> bool {
        let (kind, rule) = (entry.file_type(), self.ignored.matched(place, entry.file_type().is_dir()));
        if is_whole_folder && is_hidden(entry.file_name()) {
            let is_within_named = self.inputs.unhidden.last().is_some_and(|named| place.starts_with(named));
            self.inputs.unhidden.extend((rule.is_whitelist() && !is_within_named).then(|| place.into()));
            return rule.is_whitelist() || is_within_named && !rule.is_ignore();
        }
        let is_special = !(kind.is_dir() || kind.is_file() || kind.is_symlink());
        !(rule.is_ignore() || is_whole_folder && is_special)
    }

    /// A link that is named is followed, and one within a folder stays a link.
    fn add(&mut self, path: &Path, name: &Path, is_unnamed: bool) -> Result<()> {
        let advice =
            if name.as_os_str().is_empty() { "; a line in .intertieignore leaves it out" } else { "" };
        let top = path.metadata().with_context(|| format!("cannot read the input {}", path.display()))?;
        let mut entries = WalkDir::new(path).into_iter();
        while let Some(entry) = entries.next() {
            let entry = entry.map_err(|error| {
                anyhow::anyhow!("cannot read the input {}: {error}{advice}", path.display())
            })?;
            let place: PathBuf =
                name.components().chain(entry.path().strip_prefix(path)?.components()).collect();
            let is_site = is_unnamed && entry.file_type().is_dir() && is_site_folder(entry.path());
            // A folder that is shown beneath a link needs a real folder in that link's place.
            let is_link = entry.depth() > 0 && entry.file_type().is_symlink();
            let is_covered =
                |shown: &PathBuf| place.starts_with(shown) || is_link && shown.starts_with(&place);
            if self.covered.iter().any(is_covered)
                || entry.depth() > 0
                    && (is_site || !self.is_wanted(&entry, &place, name.as_os_str().is_empty()))
            {
                if entry.file_type().is_dir() {
                    entries.skip_current_dir();
                }
                continue;
            }
            let about = if entry.depth() == 0 { top.clone() } else { entry.metadata()? };
            let is_plain = about.is_file() || about.is_dir() || about.is_symlink();
            ensure!(is_plain, "the input {} is neither a file nor a folder", entry.path().display());
            let is_secret = self.secrets.contains(&identity(&about));
            ensure!(
                !is_secret,
                "the input {} holds the site's keys; name only what the job needs",
                path.display()
            );
            self.insert(place, entry.into_path(), about)?;
            if is_unnamed && self.inputs.files.len() > MOST_IN_FOLDER {
                break;
            }
        }
        Ok(())
    }

    fn insert(&mut self, place: PathBuf, source: PathBuf, about: Metadata) -> Result<()> {
        match self.inputs.files.get(&place) {
            Some((_, earlier)) if identity(earlier) == identity(&about) => {}
            // A link that is also named by itself has been followed.
            Some(_) if about.is_symlink() => {}
            Some((other, earlier)) if !earlier.is_symlink() => {
                bail!(
                    "the inputs {} and {} would both be {}; rename one",
                    other.display(),
                    source.display(),
                    place.display()
                )
            }
            _ => drop(self.inputs.files.insert(place, (source, about))),
        }
        ensure!(
            self.inputs.files.len() <= MOST_FILES,
            "there are more than {MOST_FILES} input files; pack them into an archive"
        );
        Ok(())
    }

    fn check_folder(&self) -> Result<()> {
        let (here, inputs) = (std::env::current_dir()?, &self.inputs);
        let cause = if std::env::home_dir()
            .and_then(|home| home.canonicalize().ok())
            .is_some_and(|home| home.starts_with(&here))
        {
            "it is your home folder, or holds it".into()
        } else if inputs.files.len() > MOST_IN_FOLDER {
            format!("it has more than {MOST_IN_FOLDER} files")
        } else if inputs.bytes() > LARGEST_FOLDER {
            format!("it holds {}, and the limit is {}", rounded(inputs.bytes()), Size(LARGEST_FOLDER))
        } else {
            return Ok(());
        };
        bail!(
            "the submit folder {} cannot travel with the job: {cause}. {}\nName what the job needs with --input, \
             leave entries out in {IGNORE_FILE}, or submit from a folder of the job's own.",
            here.display(),
            inputs.largest()
        )
    }
}

fn rounded(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

impl Inputs {
    pub(super) fn gather(Wanted { takes_folder, named, staged, keys, covered }: Wanted) -> Result<Self> {
        let inputs = Self { staged: staged.into(), ..Self::default() };
        let mut gatherer = Gatherer {
            inputs,
            ignored: read_ignore_file()?,
            secrets: identities_in(keys),
            covered: covered.into(),
        };
        if takes_folder {
            gatherer.add(Path::new("."), Path::new(""), true)?;
            gatherer.check_folder()?;
        }
        for path in named {
            let name = place_of(path).with_context(|| format!("cannot read the input {}", path.display()))?;
            gatherer.add(path, &name, false)?;
        }
        for input in staged {
            if let Input::File { name, source, .. } = input {
                gatherer.add(source, Path::new(name), false)?;
            }
        }
        let mut files = gatherer.inputs.files;
        files.remove(Path::new(""));
        // What is named beneath a link needs a real folder there.
        let pairs = files.iter().zip(files.keys().skip(1));
        let covered: Vec<_> = pairs
            .filter(|((place, (_, about)), next)| about.is_symlink() && next.starts_with(place))
            .map(|((place, _), _)| place.clone())
            .collect();
        files.retain(|place, _| covered.binary_search(place).is_err());
        Ok(Self { files, ..gatherer.inputs })
    }

    fn sizes(&self) -> impl Iterator<Item = (&PathBuf, u64)> {
        self.files.iter().map(|(place, (_, about))| (place, if about.is_file() { about.len() } else { 0 }))
    }

    /// Without the archive's headers.
    pub(super) fn bytes(&self) -> u64 {
        self.sizes().map(|(_, size)| size).sum()
    }

    /// A sentence that names the entries which hold the most.
    pub(super) fn largest(&self) -> String {
        let mut sums = BTreeMap::<Component, (u64, usize)>::new();
        for (top, size) in self.sizes().filter_map(|(place, size)| Some((place.components().next()?, size))) {
            let sum = sums.entry(top).or_default();
            *sum = (sum.0 + size, sum.1 + 1);
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        // Each file takes room in the archive, however small it is.
        sums.sort_by_key(|(_, (bytes, count))| std::cmp::Reverse(bytes + *count as u64 * 4096));
        let named = sums.iter().take(5).map(|(top, (bytes, count))| {
            let count = if *count > 1 { format!(" in {} entries", count - 1) } else { String::new() };
            format!("{} ({}{count})", top.as_os_str().display(), rounded(*bytes))
        });
        format!("The largest entries are {}.", named.collect::<Vec<_>>().join(", "))
    }

    /// Each link by its place, with its target.
    pub(super) fn links(&self) -> impl Iterator<Item = (&Path, PathBuf)> {
        let links = self.files.iter().filter(|(_, (_, about))| about.is_symlink());
        links.filter_map(|(place, (source, _))| Some((place.as_path(), source.read_link().ok()?)))
    }

    /// Whether the files travel as a tree. Few bytes are sooner sent whole than compared with what a site has.
    pub(super) fn is_tree(&self) -> bool {
        self.bytes() + 512 * self.files.len() as u64 > Size::SMALL_FILE
    }

    /// Whether there is anything for [`Self::pack`].
    pub(super) fn has_archive(&self) -> bool {
        !self.is_tree() || self.staged.iter().any(|input| matches!(input, Input::Script { .. }))
    }

    fn mode_of(&self, place: &Path, about: &Metadata) -> u32 {
        let is_program = |input: &Input| matches!(input, Input::File { name, is_program: true, .. } if place == Path::new(name));
        about.mode() & 0o777 | if self.staged.iter().any(is_program) { 0o700 } else { 0 }
    }

    pub(super) fn describe(&self, memo: Option<&Memo>) -> Result<Described> {
        let (mut describer, mut last) = (Describer::new(memo)?, Path::new(""));
        for (place, (source, about)) in &self.files {
            // A file that is named comes without the folders above it.
            let unlisted: Vec<_> =
                place.ancestors().skip(1).take_while(|above| !last.starts_with(above)).collect();
            unlisted.into_iter().rev().try_for_each(|folder| describer.add_folder(folder, 0o755))?;
            let added = describer.add(place, source, about, self.mode_of(place, about));
            added.with_context(|| format!("cannot read the input {}", source.display()))?;
            last = place;
        }
        describer.finish().context("the inputs cannot be sent")
    }

    /// The file that has this place in the working folder.
    pub(super) fn locate(&self, place: &Path) -> PathBuf {
        self.files.get(place).and_then(|(source, _)| source.canonicalize().ok()).unwrap_or_default()
    }

    /// Writes the archive of all that does not travel as a tree.
    pub(super) fn pack(&self, to: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(io::BufWriter::with_capacity(64 << 10, to));
        for (place, (source, about)) in (!self.is_tree()).then_some(&self.files).into_iter().flatten() {
            let unreadable = || format!("cannot read the input {}", source.display());
            if !about.is_file() {
                let kind = if about.is_dir() {
                    Kind::Folder
                } else {
                    Kind::Link(source.read_link().with_context(unreadable)?)
                };
                Item::new(place, kind, about).append(&mut archive, io::empty())?;
                continue;
            }
            let item =
                Item { mode: self.mode_of(place, about), ..Item::new(place, Kind::File(about.len()), about) };
            let mut content = File::open(source).with_context(unreadable)?.take(about.len());
            item.append(&mut archive, &mut content)?;
            ensure!(
                content.limit() == 0,
                "the input {} shrank while it was sent; submit again",
                source.display()
            );
        }
        for input in &self.staged {
            if let Input::Script { name, text } = input {
                let item = Item {
                    path: name.into(),
                    kind: Kind::File(text.len() as u64),
                    mode: 0o700,
                    modified: Duration::ZERO,
                };
                item.append(&mut archive, &text[..])?;
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }
}
