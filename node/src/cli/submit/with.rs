//! The folders that a job brings with `--with`: which they are, and where the job sees them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_protocol::{Mount, Name, SubmitFolder};
use walkdir::{DirEntry, WalkDir};

use crate::system;

/// The folders of an interpreter's installation that it needs in order to run. The others stay at home, since it may be
/// installed in a place such as `~/.local`.
const OF_INTERPRETER: [&str; 3] = ["bin", "lib", "lib64"];
const MOST_LINKS: usize = 40;

/// A folder that travels as one tree.
pub(super) struct Brought {
    /// The paths where the job sees it. The first is its real path, and any other leads there through a link.
    pub(super) paths: Vec<PathBuf>,
    /// It is false for the library of an interpreter whose virtual environment does not use the packages there.
    has_packages: bool,
}

impl Brought {
    /// Whether what lies beneath this entry travels.
    pub(super) fn takes(&self, entry: &Path) -> bool {
        self.has_packages || !entry.ends_with("site-packages")
    }

    fn forget_other_paths(&mut self, goes: impl Fn(&Path) -> bool) {
        let real = self.paths[0].clone();
        self.paths.retain(|path| *path == real || !goes(path));
    }

    fn files(&self) -> impl Iterator<Item = DirEntry> {
        WalkDir::new(&self.paths[0]).into_iter().filter_entry(|entry| self.takes(entry.path())).flatten()
    }
}

#[derive(Default)]
pub(super) struct With {
    pub(super) folders: Vec<Brought>,
    /// Each virtual or conda environment that the user has named, with the variable that names an active one.
    environments: Vec<(&'static str, PathBuf)>,
    /// The attributes of a pool whose system can run those environments.
    pub(super) needs: Vec<Name>,
}

impl With {
    /// `here` is the submit folder.
    pub(super) fn named(named: &[PathBuf], here: &Path) -> Result<Self> {
        let (mut with, mut software) = (Self::default(), Vec::new());
        for typed in named {
            software
                .extend(with.add_named(typed, here).with_context(|| format!("--with {}", typed.display()))?);
        }
        let software = with.folders.iter().filter(|folder| software.contains(&folder.paths[0]));
        with.needs.extend(system::needed_by(software.flat_map(Brought::files)));
        with.needs.sort();
        with.needs.dedup();
        // A folder within another is there already.
        let whole = with.folders.iter().filter(|folder| folder.has_packages);
        let real: Vec<_> = whole.map(|folder| folder.paths[0].clone()).collect();
        let is_inner = |path: &Path| real.iter().any(|outer| path != outer && path.starts_with(outer));
        with.folders.retain(|folder| !folder.paths.iter().all(|path| is_inner(path)));
        // So is a link within another, and it leads to the real path.
        with.folders.iter_mut().for_each(|folder| folder.forget_other_paths(is_inner));
        for (_, folder) in with.environments.iter().filter(|(variable, _)| *variable == "VIRTUAL_ENV") {
            with.check_interpreter(folder).with_context(|| format!("--with {}", folder.display()))?;
        }
        ensure!(
            with.paths().count() <= Mount::MOST,
            "a job has at most {} folders from --with; name one that holds several",
            Mount::MOST
        );
        Ok(with)
    }

    /// Gives the folders of software that this has added.
    fn add_named(&mut self, typed: &Path, here: &Path) -> Result<Vec<PathBuf>> {
        // No shell has read a script's `#INTERTIE` lines.
        let expanded =
            typed.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        let typed = expanded.as_deref().unwrap_or(typed);
        if let Some(system) = SubmitFolder::obstacle(here).filter(|_| typed.is_relative()) {
            bail!(
                "a job cannot start in the system folder {system}, so it would not find a relative path; give the absolute one"
            );
        }
        let real = self.add(typed, here, true)?;
        let (variable, interpreter) = if real.join("conda-meta").is_dir() {
            ("CONDA_PREFIX", vec![])
        } else if real.join("pyvenv.cfg").is_file() {
            ("VIRTUAL_ENV", self.add_interpreter(&real, here).context("its interpreter cannot travel")?)
        } else {
            return Ok(vec![]);
        };
        self.environments.push((variable, real.clone()));
        Ok([vec![real], interpreter].concat())
    }

    /// Gives the folder's real path.
    fn add(&mut self, typed: &Path, here: &Path, has_packages: bool) -> Result<PathBuf> {
        let real = typed.canonicalize()?;
        ensure!(real.is_dir(), "it is no folder; name its folder, or send it with --input");
        // `..` leads to the real parent of what stands before it.
        let spelled = here.join(typed).components().try_fold(PathBuf::new(), |path, part| match part {
            Component::ParentDir => path.join(part).canonicalize(),
            _ => Ok(path.join(part)),
        })?;
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let known = self.folders.iter().position(|folder| folder.paths[0] == real).unwrap_or_else(|| {
            self.folders.push(Brought { paths: vec![], has_packages });
            self.folders.len() - 1
        });
        self.folders[known].has_packages |= has_packages;
        for path in [real.clone(), spelled] {
            if let Some(system) = SubmitFolder::obstacle(&path) {
                bail!("it would cover the system folder {system} there, or lie within it");
            }
            ensure!(
                !here.starts_with(&path),
                "it is the submit folder or holds it, and that is where the job writes; name a folder within it or beside it"
            );
            ensure!(
                home.as_ref().is_none_or(|home| !home.starts_with(&path)),
                "it is your home folder or holds it; name only what the job needs"
            );
            ensure!(path.to_str().is_some(), "its path is not UTF-8; rename it");
            let paths = &mut self.folders[known].paths;
            paths.extend((!paths.contains(&path)).then_some(path));
        }
        Ok(real)
    }

    /// Adds the installation that a virtual environment was made from, and gives its folders. If that is the system's, the
    /// host must have the same.
    fn add_interpreter(&mut self, environment: &Path, here: &Path) -> Result<Vec<PathBuf>> {
        let settings = intertie_jobfile::read_text(&environment.join("pyvenv.cfg"))?;
        let setting = |wanted: &str| {
            let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
            pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim())
        };
        let has_packages =
            setting("include-system-site-packages").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let (bin, python) = (
            Path::new(setting("home").context("pyvenv.cfg names no `home`")?),
            environment.join("bin/python"),
        );
        let linked = python.canonicalize().with_context(|| format!("{} leads nowhere", python.display()))?;
        // An environment may have a copy of the program in place of a link, and still needs its library.
        let program =
            if linked.starts_with(environment) { bin.join("python3").canonicalize()? } else { linked };
        if system::has_program(&program) {
            // The environment may link to `python3`, which is another version at a host that has several.
            let chain = links_from(python).filter(|path| system::has_program(path));
            self.needs.extend(chain.chain([program]).filter_map(|path| system::attribute_of_python(&path)));
            return Ok(vec![]);
        }
        let real = program.ancestors().nth(2).context("it has no folder of its own")?;
        let spelled = bin.parent().filter(|prefix| prefix.canonicalize().is_ok_and(|prefix| prefix == real));
        let folders = OF_INTERPRETER.map(|name| spelled.unwrap_or(real).join(name));
        let folders = folders.iter().filter(|folder| folder.is_dir());
        folders
            .map(|folder| self.add(folder, here, has_packages).with_context(|| folder.display().to_string()))
            .collect()
    }

    /// The job must find each link on the way from a virtual environment's `python`.
    fn check_interpreter(&self, environment: &Path) -> Result<()> {
        for path in links_from(environment.join("bin/python")) {
            ensure!(
                self.covers(&path) || path.starts_with("/etc/alternatives") || system::has_program(&path),
                "its python leads through {}, which is not sent; add --with {}",
                path.display(),
                path.parent().unwrap_or(&path).display()
            );
        }
        Ok(())
    }

    /// For a submit folder that travels. Its own links then lead to the folders within it.
    pub(super) fn rely_on_links_in(&mut self, here: &Path) {
        let within = self.folders.iter_mut().filter(|folder| folder.paths[0].starts_with(here));
        within.for_each(|folder| folder.forget_other_paths(|path| path.starts_with(here)));
    }

    /// Whether a virtual environment needs a Python that does not travel.
    pub(super) fn needs_python(&self) -> bool {
        self.needs.iter().any(|name| name.as_str().contains("python"))
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.folders.iter().flat_map(|folder| &folder.paths)
    }

    pub(super) fn covers(&self, path: &Path) -> bool {
        self.paths().any(|folder| path.starts_with(folder))
    }

    /// Whether conda itself travels, so that a script can activate an environment.
    pub(super) fn has_conda(&self) -> bool {
        self.paths().any(|folder| folder.join("condabin").is_dir())
    }

    /// The variables that make the environments active. The first that is named comes first on the `PATH`, and `path` last.
    pub(super) fn variables(&self, path: &str) -> Vec<(Vec<u8>, Vec<u8>)> {
        let bins: String =
            self.environments.iter().map(|(_, folder)| format!("{}/bin:", folder.display())).collect();
        let path = (!bins.is_empty()).then(|| ("PATH", bins + path));
        let own = self.environments.iter().rev().map(|(name, folder)| (*name, folder.display().to_string()));
        own.chain(path).map(|(name, value)| (name.into(), value.into())).collect()
    }
}

/// The path, and each path that it leads to as a link.
fn links_from(path: PathBuf) -> impl Iterator<Item = PathBuf> {
    std::iter::successors(Some(path), |link| Some(link.parent()?.join(link.read_link().ok()?)))
        .take(MOST_LINKS)
}
