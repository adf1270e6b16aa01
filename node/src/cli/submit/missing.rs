//! Looks for what a portable job would miss at a partner. It reads a script's words and runs nothing, so it finds the
//! usual mistakes and not all.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use intertie_api_types::modules::ModulesView;
use intertie_protocol::Modules;

use super::modules::Use;
use super::with::With;
use crate::cli::inputs::Inputs;
use crate::screen::tell;

/// What every host shows a sandbox of its own system, or gives it afresh.
const PROVIDED: [&str; 10] =
    ["/bin", "/dev", "/lib", "/lib32", "/lib64", "/proc", "/sbin", "/sys", "/usr", "/work"];
/// The variables that a job has wherever it runs, or whose absence changes no result.
const USUAL: [&str; 12] =
    ["HOME", "HOSTNAME", "LANG", "LOGNAME", "OLDPWD", "PATH", "PWD", "SHELL", "TERM", "TMPDIR", "USER", "_"];
/// Each of these shows that the submitter's shell has software loaded, which `sbatch` would pass on.
const ACTIVE: [&str; 3] = ["VIRTUAL_ENV", "CONDA_PREFIX", "LOADEDMODULES"];
const MOST_FINDINGS: usize = 20;
/// So many different words are looked up in the file system.
const MOST_PATHS: usize = 10_000;

pub(super) struct Survey<'a> {
    /// The script's name, for messages.
    pub(super) name: String,
    /// It is empty for a command.
    pub(super) text: &'a [u8],
    pub(super) words: &'a [String],
    /// The variables that are sent.
    pub(super) variables: &'a [(Vec<u8>, Vec<u8>)],
    pub(super) folder: &'a Path,
    pub(super) inputs: Option<&'a Inputs>,
    pub(super) with: &'a With,
}

/// Splits a line roughly as a shell would, and leaves out its comment.
fn words_of(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split(|c: char| c.is_whitespace() || "\"'`;|&<>()=:,".contains(c));
    words.filter(|word| !word.is_empty()).take_while(|word| !word.starts_with('#'))
}

/// The commands of a line, each as its words up to its first redirection.
fn commands_of(line: &str) -> impl Iterator<Item = Vec<&str>> {
    let code = line.split(" #").next().filter(|code| !code.trim_start().starts_with('#')).unwrap_or_default();
    code.split([';', '&', '|']).map(|command| {
        words_of(command.split(['<', '>']).next().unwrap_or_default())
            .skip_while(|word| ["then", "do", "else", "{"].contains(word))
            .collect()
    })
}

/// Whether a script asks if it has modules or conda, and so has a way to do without them.
fn asks_first(text: &str) -> bool {
    ["command -v module", "type module", "command -v conda"].iter().any(|test| text.contains(test))
}

/// Whether a line goes on after a command of it has failed.
fn has_fallback(line: &str) -> bool {
    line.split_once("||").is_some_and(|(_, rest)| !words_of(rest).any(|word| word == "exit"))
}

/// The lines whose commands the script cannot do without.
fn needed_lines(text: &str) -> impl Iterator<Item = &str> {
    (!asks_first(text)).then(|| text.lines()).into_iter().flatten().filter(|line| !has_fallback(line))
}

impl Survey<'_> {
    /// The absolute path that a word names, without `..`.
    fn path_in(&self, word: &str) -> Option<PathBuf> {
        let starts = [
            ("~", None),
            ("$HOME", None),
            ("${HOME}", None),
            ("$SLURM_SUBMIT_DIR", Some(self.folder)),
            ("${SLURM_SUBMIT_DIR}", Some(self.folder)),
        ];
        let expanded = starts.into_iter().find_map(|(start, folder)| {
            let rest = word.strip_prefix(start)?.strip_prefix('/')?;
            Some(folder.map(PathBuf::from).or_else(|| std::env::home_dir()?.canonicalize().ok())?.join(rest))
        });
        let mut path = PathBuf::new();
        for part in expanded.unwrap_or_else(|| self.folder.join(word)).components() {
            match part {
                Component::ParentDir => drop(path.pop()),
                // The rest depends on what the shell puts in.
                Component::Normal(name) if name.as_bytes().iter().any(|byte| b"$*?[{".contains(byte)) => {
                    break;
                }
                part => path.push(part),
            }
        }
        Some(path).filter(|path| path.parent().is_some())
    }

    /// Whether the job names its folder by a path that is only right where the folder has that path.
    pub(super) fn spells_folder(&self) -> bool {
        let text = String::from_utf8_lossy(self.text);
        let values: Vec<_> = self.variables.iter().map(|(_, value)| String::from_utf8_lossy(value)).collect();
        let lines = text
            .lines()
            .chain(self.words.iter().map(String::as_str))
            .chain(values.iter().map(|value| &**value));
        let is_absolute =
            |word: &&str| ["/", "~/", "$HOME/", "${HOME}/"].iter().any(|start| word.starts_with(start));
        let mut paths = lines.flat_map(words_of).filter(is_absolute).filter_map(|word| self.path_in(word));
        paths.any(|path| path.starts_with(self.folder))
            || self
                .inputs
                .into_iter()
                .flat_map(Inputs::links)
                .any(|(_, target)| target.starts_with(self.folder))
    }

    /// Says why the job will not find a file that is there at home.
    fn absence(&self, path: &Path) -> Option<String> {
        if self.with.covers(path) {
            return None;
        }
        let Ok(within) = path.strip_prefix(self.folder) else {
            let is_provided = PROVIDED.iter().any(|system| path.starts_with(system))
                || path == Path::new("/tmp")
                || intertie_runner::wrapper::etc::is_provided(path);
            let is_there = path.exists()
                || !path.starts_with("/tmp")
                    && path.parent().is_some_and(|above| above.parent().is_some() && above.exists());
            return (!is_provided && is_there && !self.folder.starts_with(path)).then(|| {
                format!(
                    "{} lies outside the submit folder; bring its folder with --with, send it with \
                     --input and use its last name, or keep the job here with --home",
                    path.display()
                )
            });
        };
        let is_sent = self.inputs.is_some_and(|inputs| {
            let is_link = |above: &Path| inputs.files.get(above).is_some_and(|(_, about)| about.is_symlink());
            within.ancestors().any(is_link)
                || inputs
                    .files
                    .range(within.to_owned()..)
                    .next()
                    .is_some_and(|(place, _)| place.starts_with(within))
        });
        (!is_sent && path.is_file())
            .then(|| format!("{0} is not sent; add --input {0} if the job reads it", within.display()))
    }

    /// The script. Of a command that gives a shell its code, it is that code if it loads modules.
    fn code(&self) -> Cow<'_, str> {
        match self.words {
            [shell, flags, code, ..]
                if self.text.is_empty()
                    && shell.ends_with("sh")
                    && flags.starts_with('-')
                    && flags.ends_with('c') =>
            {
                let loads = code.lines().flat_map(commands_of).any(|command| Use::of(&command).is_some());
                if loads { format!("#!{shell}\n{code}").into() } else { "".into() }
            }
            _ => String::from_utf8_lossy(self.text),
        }
    }

    pub(super) fn has_code(&self) -> bool {
        !self.code().is_empty()
    }

    fn has_module_command(&self) -> bool {
        let text = self.code();
        let is_bash = text
            .lines()
            .next()
            .is_some_and(|line| words_of(line.trim_start_matches("#!")).any(|word| word.ends_with("bash")));
        is_bash || ["modules.sh", "lmod.sh"].iter().any(|file| text.contains(file))
    }

    /// The modules that the script cannot do without.
    pub(super) fn modules(&self) -> Vec<String> {
        let text = self.code();
        let commands = needed_lines(&text).flat_map(commands_of);
        let loaded =
            commands.filter_map(
                |command| if let Use::Loads(names) = Use::of(&command)? { Some(names) } else { None },
            );
        loaded
            .flatten()
            .filter(|name| Modules::is_name(name))
            .map(String::from)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// Says why a command cannot work at a partner.
    fn software(&self, command: &[&str], shared: Option<&ModulesView>) -> Option<String> {
        let quoted = || format!("`{}`", command[..command.len().min(3)].join(" "));
        if let Some(used) = Use::of(command) {
            let why = match shared.map(|shared| used.obstacle(shared)) {
                None => "has no effect, since a script that can do without modules is given none".into(),
                Some(Some(why)) => why,
                Some(None) if self.has_module_command() => return None,
                Some(None) => "works only in bash; begin the script with #!/bin/bash, or add the line `. /etc/profile.d/modules.sh`".into(),
            };
            return Some(format!("{} {why}", quoted()));
        }
        match command {
            ["spack", "load", ..] => Some(format!("{} needs this site's Spack", quoted())),
            ["sbatch", _, ..] => Some("`sbatch` needs this site's Slurm".into()),
            ["conda" | "mamba" | "micromamba" | "source", "activate", ..] if !self.with.has_conda() => {
                Some(format!(
                    "`{} activate` needs an environment that is installed here; --with brings one and makes it active, in place of this line",
                    command[0]
                ))
            }
            ["source" | ".", file, ..] if file.ends_with("/activate") => {
                let path = self.path_in(file).filter(|path| path.is_file())?;
                self.absence(&path).map(|_| {
                    let environment = path.ancestors().nth(2).unwrap_or(&path).display();
                    format!("the environment that {file} activates is not sent; add --with {environment}")
                })
            }
            _ => None,
        }
    }

    /// The variables that the script reads and never sets, which are set here and are not sent.
    fn unsent_variables<'t>(&self, text: &'t str) -> BTreeSet<&'t str> {
        let code = || text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let name = |rest: &'t str| {
            rest.trim_start_matches('{').split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()
        };
        let mut read: BTreeSet<_> =
            code().flat_map(|line| line.split('$').skip(1)).filter_map(name).collect();
        read.retain(|name| {
            !name.is_empty()
                && std::env::var_os(name).is_some()
                && !USUAL.contains(name)
                && !name.starts_with("SLURM")
        });
        read.retain(|name| {
            !self.variables.iter().any(|(sent, _)| sent == name.as_bytes())
                && !text.contains(&format!("{name}="))
        });
        read
    }

    /// Warns of what may be missing, and fails for what surely is. `shared` asks the site which modules are to be had.
    pub(super) fn check(&self, shared: impl FnOnce() -> Result<ModulesView>) -> Result<()> {
        let (text, mut seen) = (self.code(), BTreeSet::new());
        let (mut refusals, mut warnings, asks_first) = (Vec::new(), Vec::new(), asks_first(&text));
        let uses_modules =
            needed_lines(&text).flat_map(commands_of).any(|command| Use::of(&command).is_some());
        let shared = uses_modules.then(shared).transpose()?;
        for (number, line) in (1..).zip(text.lines()) {
            let line = if number == 1 { line.trim_start_matches("#!") } else { line };
            let software: Vec<_> =
                commands_of(line).filter_map(|command| self.software(&command, shared.as_ref())).collect();
            let found = if asks_first || has_fallback(line) { &mut warnings } else { &mut refusals };
            found.extend(software.iter().map(|cause| format!("{}:{number}: {cause}", self.name)));
            let fresh = words_of(line)
                .filter(|word| software.is_empty() && seen.len() < MOST_PATHS && seen.insert(*word));
            let absent = fresh.filter_map(|word| self.absence(&self.path_in(word)?));
            warnings.extend(absent.map(|cause| format!("{}:{number}: {cause}", self.name)));
        }
        let is_module = |command: Vec<&str>| matches!(command[..], ["module" | "ml", ..]);
        if !uses_modules && warnings.is_empty() && needed_lines(&text).flat_map(commands_of).any(is_module) {
            warnings.push(
                "the script has no `module load`, so it is not given the command `module` either".into(),
            );
        }
        if !self.text.is_empty() {
            warnings.extend(self.words.iter().filter_map(|word| self.absence(&self.path_in(word)?)));
            let unsent = self.unsent_variables(&text).into_iter();
            warnings.extend(unsent.map(|name| {
                format!("the script reads ${name}, and your variables are not sent; add --env {name}")
            }));
            let active = ACTIVE.into_iter().filter(|name| {
                std::env::var_os(name)
                    .is_some_and(|value| !value.is_empty() && !self.with.covers(value.as_ref()))
            });
            warnings.extend(active.map(|name| {
                format!("what your shell has loaded (${name}) does not travel; --with brings an environment, and --home keeps all")
            }));
        }
        for (place, target) in self.inputs.into_iter().flat_map(Inputs::links) {
            let reached = self.path_in(&place.with_file_name("").join(target).to_string_lossy());
            if reached.is_some_and(|path| path.exists() && self.absence(&path).is_some()) {
                warnings.push(format!(
                    "the link {0} leads to what is not sent; --input {0} sends that in its place",
                    place.display()
                ));
            }
        }
        for warning in warnings.iter().take(MOST_FINDINGS) {
            tell(&format!("warning: {warning}"));
        }
        refusals.truncate(MOST_FINDINGS);
        ensure!(
            refusals.is_empty(),
            "{}\nA portable job has only its host's system and the files that it takes along. Bring the software with --with, --image or --input, \
             or keep the job here with --home. --unchecked sends it as it is.",
            refusals.join("\n")
        );
        Ok(())
    }
}
