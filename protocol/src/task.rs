//! A job's command. It travels with the permit and stays out of the ledger.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::bundle::Bundle;
use crate::signed::require;
use crate::{Feature, Hash, Image, Invalid, Modules, Mount, Places, Span, codec};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// Keeps a reader of the ledger from testing guesses against the hash.
    pub salt: [u8; 16],
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Files and folders beneath the working folder that go back home.
    pub outputs: Vec<String>,
    /// For each part of a job file, what `srun` starts. A plain command has none.
    pub parts: Vec<Ranks>,
    /// Whether the job sees no more of the machine than it was given.
    pub is_virtual: bool,
    /// These are no part of the task's own encoding. They travel beside it, in [`crate::Message::WantWith`].
    #[serde(skip)]
    pub extras: Vec<Extra>,
}

/// Something that a task asks of its host, and that only a host with the matching [`Feature`] can give. A later
/// release adds variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extra {
    Folder(SubmitFolder),
    /// The inputs hold symbolic links.
    Links,
    /// Some of the outputs are patterns.
    Patterns,
    /// The host fetches [`crate::Part::Stdin`] while the job runs.
    Stdin,
    Signal(Warning),
    /// The name and the value of a variable that is not UTF-8.
    Variable(Vec<u8>, Vec<u8>),
    /// The command runs once for each member.
    Bundle(Bundle),
    /// The job sees one of its contract's trees, read-only.
    With(Mount),
    Image(Image),
    /// The job has the command `module`, with which it loads these modules of its host's.
    Modules(Vec<String>),
    /// The job has its files at these paths of its image. All that its outputs select comes back, changed or not.
    Places(Places),
    /// The command has a terminal, and its standard input is a series of [`crate::Typed`].
    Terminal,
}

/// The folder from which a job was submitted. The job's working folder appears at its path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubmitFolder {
    pub path: String,
    /// The user's home folder, unless it lies within `path`. It becomes the job's `HOME`.
    pub home: Option<String>,
    /// Whether the job spells out the path, and so cannot run where the folder would have another.
    pub is_named: bool,
    pub umask: u32,
}

/// A signal that warns a job of its time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// As Linux numbers it.
    pub signal: u8,
    pub before: Span,
    /// Whether it goes to the script itself. Otherwise it goes to the tasks that `srun` has started.
    pub is_for_script: bool,
}

impl SubmitFolder {
    /// What a sandbox provides itself. A submit folder may not be one of these, nor hold one.
    pub const SYSTEM: [&str; 15] = [
        "/bin",
        "/dev",
        "/etc",
        "/lib",
        "/lib32",
        "/lib64",
        "/libx32",
        "/opt",
        "/proc",
        "/run/intertie",
        "/sbin",
        "/sys",
        "/tmp",
        "/usr",
        "/usr/local",
    ];
    /// And it may not lie within one of these either.
    const CLOSED: [&str; 8] =
        ["/dev", "/etc", "/proc", "/run/intertie", "/sys", "/usr/bin", "/usr/lib", "/usr/sbin"];

    /// The system folder that keeps a folder at this path out of a sandbox.
    pub fn obstacle(path: &Path) -> Option<&'static str> {
        let held = Self::SYSTEM.into_iter().find(|system| Path::new(system).starts_with(path));
        let is_shared_memory = path.parent().is_some_and(|parent| parent.starts_with("/dev/shm"));
        held.or(Self::CLOSED.into_iter().find(|closed| path.starts_with(closed) && !is_shared_memory))
    }

    fn is_plain(text: &str) -> bool {
        let path = Path::new(text);
        let is_normal = path.components().all(|part| part != Component::ParentDir);
        text.len() <= 4096 && !text.contains('\0') && path.is_absolute() && is_normal
    }

    fn check(&self) -> Result<(), Invalid> {
        require(
            self.home.iter().chain([&self.path]).all(|path| Self::is_plain(path)),
            "a folder must be absolute, without `..`",
        )?;
        require(
            self.home.iter().all(|home| *home == self.path || !Path::new(home).starts_with(&self.path)),
            "a home lies within the submit folder",
        )?;
        let is_open = |path: &String| Self::obstacle(Path::new(path)).is_none();
        require(self.home.iter().chain([&self.path]).all(is_open), "a folder would cover a system folder")
    }
}

impl Extra {
    fn check(&self) -> Result<(), Invalid> {
        match self {
            Self::Folder(folder) => folder.check(),
            Self::Signal(warning) => require((1..=64).contains(&warning.signal), "there is no such signal"),
            Self::Variable(name, value) => {
                let is_named = !name.is_empty() && !name.contains(&b'=') && !name.contains(&0);
                require(is_named && !value.contains(&0), "a variable has no name, or holds a NUL byte")
            }
            Self::Bundle(bundle) => bundle.check(),
            Self::Image(image) => require(
                image.folder.as_deref().is_none_or(SubmitFolder::is_plain),
                "a folder must be absolute, without `..`",
            ),
            Self::With(Mount { path, .. }) => require(
                SubmitFolder::is_plain(path) && SubmitFolder::obstacle(path.as_ref()).is_none(),
                "a folder must be absolute, without `..`, and cover no system folder",
            ),
            Self::Modules(names) => require(
                names.len() <= Modules::MOST_LOADED && names.iter().all(|name| Modules::is_name(name)),
                "a job loads more than 256 modules, or one whose name is not plain",
            ),
            Self::Places(places) => places.check(),
            Self::Links | Self::Patterns | Self::Stdin | Self::Terminal => Ok(()),
        }
    }

    pub fn mounts(extras: &[Self]) -> impl Iterator<Item = &Mount> {
        extras.iter().filter_map(|extra| if let Self::With(mount) = extra { Some(mount) } else { None })
    }

    pub fn image(extras: &[Self]) -> Option<&Image> {
        extras.iter().find_map(|extra| if let Self::Image(image) = extra { Some(image) } else { None })
    }

    pub fn places(extras: &[Self]) -> Option<&Places> {
        extras.iter().find_map(|extra| if let Self::Places(places) = extra { Some(places) } else { None })
    }

    /// It is `None` for a job that does not use its host's modules at all.
    pub fn modules(extras: &[Self]) -> Option<&[String]> {
        extras.iter().find_map(|extra| if let Self::Modules(names) = extra { Some(&names[..]) } else { None })
    }

    /// What a host must have for a task with these extras, each once.
    pub fn features(extras: &[Self]) -> Vec<Feature> {
        let of = |extra: &Self| match extra {
            Self::Folder(folder) if folder.is_named => &[Feature::Folder, Feature::SamePath][..],
            Self::Folder(_) => &[Feature::Folder],
            Self::Links => &[Feature::Links],
            Self::Patterns => &[Feature::Patterns],
            Self::Stdin => &[Feature::Stdin],
            Self::Signal(_) => &[Feature::Signal],
            Self::Variable(..) => &[Feature::RawVariables],
            Self::Bundle(_) => &[Feature::Bundles],
            Self::Image(_) => &[Feature::Images, Feature::Trees, Feature::SamePath],
            Self::With(_) => &[Feature::Trees, Feature::SamePath],
            Self::Modules(_) => &[Feature::Modules],
            Self::Places(_) => &[Feature::Places],
            Self::Terminal => &[Feature::Terminal],
        };
        extras.iter().flat_map(of).copied().collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// So many processes, with `cpus` each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    pub count: u32,
    pub cpus: u32,
    /// Of the job's nodes. A job of one part has them all.
    pub nodes: u32,
}

impl Task {
    pub const LARGEST: usize = 256 << 10;
    pub const MOST_PARTS: usize = 128;

    pub fn hash(&self) -> Hash {
        let tag = if self.extras.is_empty() { b"intertie/task/1\0" } else { b"intertie/task/2\0" };
        Hash::of(&[tag.as_slice(), &self.encoded()].concat())
    }

    pub fn bundle(&self) -> Option<&Bundle> {
        self.extras
            .iter()
            .find_map(|extra| if let Extra::Bundle(bundle) = extra { Some(bundle) } else { None })
    }

    pub fn mounts(&self) -> impl Iterator<Item = &Mount> {
        Extra::mounts(&self.extras)
    }

    fn encoded(&self) -> Vec<u8> {
        if self.extras.is_empty() { codec::encode(self) } else { codec::encode(&(self, &self.extras)) }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        require(self.command.first().is_some_and(|program| !program.is_empty()), "the command is empty")?;
        self.extras.iter().try_for_each(Extra::check)?;
        require(self.mounts().count() <= Mount::MOST, "a job has more than 32 folders from --with")?;
        let size = self.encoded().len();
        require(
            size <= Self::LARGEST,
            "command, environment and output names exceed 256K; send a script instead",
        )?;
        let has_some = |part: &Ranks| part.count > 0 && part.cpus > 0 && part.nodes > 0;
        require(self.parts.iter().all(has_some), "a part of a job has no task, CPU or node")?;
        require(self.parts.len() <= Self::MOST_PARTS, "a job has more than 128 parts")?;
        let variables = self.env.iter().flat_map(|(name, value)| [name, value]);
        let mut texts = self.command.iter().chain(&self.outputs).chain(variables);
        require(texts.all(|text| !text.contains('\0')), "a command, variable or path holds a NUL byte")?;
        let named = |(name, _): &(String, String)| !name.is_empty() && !name.contains('=');
        require(self.env.iter().all(named), "a variable's name is empty or holds `=`")?;
        let beneath = |path: &String| {
            let plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            !path.is_empty() && Path::new(path).components().all(plain)
        };
        require(self.outputs.iter().all(beneath), "an output must be a relative path without `..`")
    }
}
