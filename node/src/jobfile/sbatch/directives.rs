//! The `#SBATCH` lines of a script, found and split as `sbatch` does.

use std::collections::BTreeMap;
use std::fmt::Display;

use intertie_protocol::Task;

use crate::jobfile::options::SBATCH;
use crate::jobfile::{Fault, fault, quoted};

/// The options of one part of a job, each with its last value and the line of that.
#[derive(Default)]
pub(super) struct Component(BTreeMap<String, (usize, String)>);

impl Component {
    /// As a flag on the command line would.
    pub(super) fn set(&mut self, name: &str, value: String) {
        self.0.insert(name.into(), (1, value));
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(name, (line, _))| (name.as_str(), *line))
    }

    pub(super) fn line(&self, name: &str) -> Option<usize> {
        self.0.get(name).map(|(line, _)| *line)
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).map(|(_, value)| value.clone())
    }

    pub(super) fn value<T, E: Display>(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Fault> {
        self.0
            .get(name)
            .map(|(line, value)| read(value).or_else(|cause| fault(*line, format!("--{name}: {cause}"))))
            .transpose()
    }
}

type Warnings = Vec<(usize, String)>;

pub(super) fn read(text: &str) -> Result<(Vec<Component>, Warnings), Fault> {
    let (mut components, mut warnings, mut has_begun) = (vec![Component::default()], Vec::new(), false);
    for (number, line) in (1..).zip(text.lines()) {
        let bare = line.trim_start();
        has_begun |= !bare.is_empty() && !bare.starts_with('#');
        let Some(directive) = line.strip_prefix("#SBATCH").filter(|_| !has_begun) else {
            let resembles =
                |mark: &str| bare.get(..mark.len()).is_some_and(|start| start.eq_ignore_ascii_case(mark));
            let why = match has_begun {
                true if resembles("#SBATCH ") => {
                    "this directive is ignored, as by sbatch: it comes after the first command"
                }
                false if resembles("#SBATCH") => {
                    "this directive is ignored, as by sbatch: write #SBATCH in capitals at the start of the line"
                }
                false if resembles("#PBS ") || resembles("#BSUB ") || resembles("#SLURM ") => {
                    "this directive is ignored: only #SBATCH is read"
                }
                _ => continue,
            };
            warnings.push((number, why.into()));
            continue;
        };
        let words = split(directive).or_else(|cause| fault(number, cause))?;
        let mut rest = &words[..];
        while !rest.is_empty() {
            let (given, more) = SBATCH.read(rest).or_else(|cause| fault(number, cause))?;
            // Nothing says whether an unknown option takes a value.
            let may_be_value =
                given.last().is_some_and(|last| last.name.starts_with('-') && last.value.is_empty());
            let last = components.len() - 1;
            components[last].0.extend(given.into_iter().map(|option| (option.name, (number, option.value))));
            match more.first().map(|word| word.to_ascii_lowercase()).as_deref() {
                Some("hetjob" | "packjob") if components.len() == Task::MOST_PARTS => {
                    return fault(number, "a job has at most 128 parts");
                }
                Some("hetjob" | "packjob") => components.push(Component::default()),
                Some(_) if !may_be_value => {
                    return fault(
                        number,
                        format!(
                            "{} is no option; quote a value with spaces, and begin a comment with #",
                            quoted(&more[0])
                        ),
                    );
                }
                _ => {}
            }
            rest = more.get(1..).unwrap_or_default();
        }
    }
    Ok((components, warnings))
}

/// Quotes and backslashes work as in a shell, but `#` begins a comment even within a word.
fn split(line: &str) -> Result<Vec<String>, &'static str> {
    let (mut words, mut word, mut quote, mut characters) = (Vec::new(), None::<String>, None, line.chars());
    while let Some(c) = characters.next() {
        match (c, quote) {
            ('\\', _) => word.get_or_insert_default().extend(characters.next()),
            ('"' | '\'', None) => (quote, _) = (Some(c), word.get_or_insert_default()),
            (_, Some(open)) if c == open => quote = None,
            ('#', None) => break,
            (_, None) if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    if quote.is_some() { Err("a quote is not closed") } else { Ok(words) }
}
