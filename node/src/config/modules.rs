//! `[modules]`: the site's environment modules, and which of them each pool shares with portable jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use globset::{Glob, GlobMatcher};
use intertie_protocol::Modules;
use intertie_runner::order::ModuleSystem;
use intertie_runner::wrapper::{etc, view};
use serde::Deserialize;
use toml::Spanned;
use walkdir::WalkDir;

use super::{Config, PoolConfig};

const MOST_FILES: usize = 50_000;
/// A larger file is no modulefile.
const LARGEST_FILE: u64 = 1 << 20;
/// What a sandbox has of its host's, or has afresh, wherever a modulefile may point.
const SEEN: [&str; 10] =
    ["/bin", "/dev", "/lib", "/lib32", "/lib64", "/proc", "/sbin", "/sys", "/tmp", "/usr"];

type Fault = (Range<usize>, String);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModulesConfig {
    command: Spanned<PathBuf>,
    paths: Spanned<Vec<Spanned<PathBuf>>>,
    #[serde(default)]
    folders: Vec<Spanned<PathBuf>>,
    /// Each module in the `paths`, with a folder that it names and that a job would not see.
    #[serde(skip)]
    found: BTreeMap<String, Option<PathBuf>>,
}

/// Selects modules: `gcc/12.2`, `gcc` for all its versions, or a pattern such as `gcc/12*`.
#[derive(Clone, Debug)]
pub struct Selector(GlobMatcher);

impl FromStr for Selector {
    type Err = globset::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(Glob::new(text.trim_end_matches('/'))?.compile_matcher()))
    }
}

/// The names under which `module load` may pick this module: its own, and each beginning that ends before a slash.
fn names_of(module: &str) -> impl Iterator<Item = &str> {
    module.match_indices('/').map(|(end, _)| &module[..end]).chain([module])
}

/// The first folder of this machine that a modulefile names outside its comments, and that `is_seen` does not accept.
fn unseen_folder(text: &str, is_seen: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let code =
        text.lines().map(str::trim_start).filter(|line| !line.starts_with('#') && !line.starts_with("--"));
    let words = code.flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'(),:;={}[]".contains(c)));
    let mut paths = words.filter(|word| word.starts_with('/') && word.len() > 1).map(Path::new);
    paths
        .find(|path| {
            path.is_dir() && !(is_seen(path) && path.canonicalize().is_ok_and(|real| is_seen(&real)))
        })
        .map(Into::into)
}

impl ModulesConfig {
    fn shown(&self) -> impl Iterator<Item = &Spanned<PathBuf>> {
        self.paths.get_ref().iter().chain(&self.folders)
    }

    pub(crate) fn system(&self) -> ModuleSystem {
        let plain = |all: &[Spanned<PathBuf>]| all.iter().map(|path| path.get_ref().clone()).collect();
        ModuleSystem {
            command: self.command.get_ref().clone(),
            paths: plain(self.paths.get_ref()),
            folders: plain(&self.folders),
        }
    }

    /// Finds the modules. `shared` are the folders that every sandbox has.
    fn scan(&mut self, site: &Path, shared: &[Spanned<PathBuf>]) -> Result<(), Fault> {
        for folder in self.shown() {
            let listed = view::check_share(folder.get_ref(), site).and_then(|()| folder.get_ref().read_dir());
            listed.map_err(|error| (folder.span(), format!("{error}")))?;
        }
        let named = self.shown().chain(shared).map(|path| path.get_ref().as_path());
        let seen: Vec<_> = named.chain(SEEN.map(Path::new)).map(PathBuf::from).collect();
        // A folder that is shown through a link has its content at the link's path.
        let real: Vec<_> = seen.iter().flat_map(|path| path.canonicalize()).collect();
        let is_seen = |path: &Path| {
            seen.iter().chain(&real).any(|folder| path.starts_with(folder)) || etc::is_provided(path)
        };
        if !self.command.get_ref().is_file() || !is_seen(self.command.get_ref()) {
            let why = "name the program in $LMOD_CMD or $MODULES_CMD, and add its folder to `folders` unless it is in /usr";
            return Err((self.command.span(), why.into()));
        }
        for top in self.paths.get_ref() {
            let files = WalkDir::new(top.get_ref()).follow_links(true).max_depth(8).into_iter().flatten();
            for (count, file) in files.enumerate() {
                if count >= MOST_FILES {
                    return Err((
                        top.span(),
                        format!("it has more than {MOST_FILES} entries; name only folders of modulefiles"),
                    ));
                }
                let name = file.path().strip_prefix(top.get_ref()).unwrap_or(file.path()).to_string_lossy();
                let is_plain =
                    file.metadata().is_ok_and(|about| about.is_file() && about.len() <= LARGEST_FILE);
                let Some(Ok(text)) = (is_plain && !name.contains("/.")).then(|| std::fs::read(file.path()))
                else {
                    continue;
                };
                let name = name.strip_suffix(".lua").or(text.starts_with(b"#%Module").then_some(&name));
                if let Some(name) = name.filter(|name| Modules::is_name(name)) {
                    let unseen = self.found.entry(name.into()).or_default();
                    *unseen =
                        unseen.take().or_else(|| unseen_folder(&String::from_utf8_lossy(&text), is_seen));
                }
            }
        }
        Ok(())
    }

    /// A name without a version is shared only if every module is that it could stand for.
    fn of(&self, pool: &PoolConfig) -> Modules {
        let (shared, others): (Vec<_>, Vec<_>) =
            self.found.iter().partition(|(name, unseen)| unseen.is_none() && pool.selects(name));
        let open: BTreeSet<_> = others.iter().flat_map(|(name, _)| names_of(name)).collect();
        let names = shared.iter().flat_map(|(name, _)| names_of(name)).filter(|name| !open.contains(name));
        Modules::new(pool.name().clone(), names.map(String::from).collect())
    }
}

impl PoolConfig {
    fn selects(&self, module: &str) -> bool {
        self.modules.iter().any(|selector| names_of(module).any(|name| selector.get_ref().0.0.is_match(name)))
    }
}

impl Config {
    /// Reads the modulefiles. `site` is the site's folder.
    pub(super) fn find_modules(&mut self, site: &Path) -> Result<(), Fault> {
        let first = self.pools.iter().find_map(|pool| pool.modules.first()).map(Spanned::span);
        match (&mut self.modules, first) {
            (None, None) => Ok(()),
            (None, Some(place)) => {
                Err((place, "add a [modules] section, which says where the modules are".into()))
            }
            (Some(modules), None) => Err((
                modules.paths.span(),
                "no pool shares these; write `modules = [\"*\"]`, or their names, in a [[pool]]".into(),
            )),
            (Some(modules), Some(place)) => {
                modules.scan(site, &self.sandbox.share)?;
                let why = "the names of the modules that the pools share come to more than 256K; share fewer";
                if Modules::are_sound(&self.shared_modules()) { Ok(()) } else { Err((place, why.into())) }
            }
        }
    }

    pub(crate) fn shared_modules(&self) -> Vec<Modules> {
        let lists = self.modules.iter().flat_map(|modules| self.pools.iter().map(|pool| modules.of(pool)));
        lists.filter(|list| !list.names.is_empty()).collect()
    }

    /// The modules that a pool has chosen and does not share, each with the folder that a job would not see.
    pub(crate) fn withheld_modules(&self) -> impl Iterator<Item = (&String, &PathBuf)> {
        let found = self.modules.iter().flat_map(|modules| &modules.found);
        found.filter_map(|(name, unseen)| {
            Some((name, unseen.as_ref().filter(|_| self.pools.iter().any(|pool| pool.selects(name)))?))
        })
    }
}
