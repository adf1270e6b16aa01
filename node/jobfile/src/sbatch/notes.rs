//! What a user is told about the options of a script, and where each option was given.

use std::sync::Arc;

use anyhow::{Result, bail};

use crate::{Described, Way};

pub(super) const EVERY_WAY: &[Way] = &[Way::HomeSlurm, Way::HomeOther, Way::Portable];
pub(super) const WITHOUT_SLURM: &[Way] = &[Way::HomeOther, Way::Portable];

/// A job has at most this many warnings, and as many refusals.
pub(super) const MOST_NOTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Line(usize),
    Variable(&'static str),
    CommandLine,
}

/// Something in the options that cannot be read.
#[derive(Debug)]
pub(super) struct Mistake {
    pub(super) place: Place,
    pub(super) cause: String,
}

pub(super) fn mistake<T>(place: Place, cause: impl Into<String>) -> Result<T, Mistake> {
    Err(Mistake { place, cause: cause.into() })
}

impl Mistake {
    pub(super) fn told(&self, file: &str) -> String {
        told(file, self.place, &self.cause)
    }
}

fn told(file: &str, place: Place, text: &str) -> String {
    match place {
        Place::Line(line) => format!("{file}:{line}: {text}"),
        Place::Variable(name) => format!("the variable {name}: {text}"),
        Place::CommandLine => format!("the command line: {text}"),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    Warning,
    Refusal,
    Mistake,
}

#[derive(PartialEq)]
struct Note {
    place: Place,
    weight: Weight,
    ways: &'static [Way],
    text: Arc<str>,
}

/// A script is read once, before it is known which way it goes, so each note lists the ways that it applies to.
pub(super) struct Notes {
    file: String,
    all: Vec<Note>,
}

impl Notes {
    pub(super) fn new(file: &str) -> Self {
        Self { file: file.into(), all: Vec::new() }
    }

    /// This does nothing without a place, which is the case for an option that was not given.
    pub(super) fn warn(&mut self, place: Option<Place>, ways: &'static [Way], text: &str) {
        self.add(place, Weight::Warning, ways, text);
    }

    pub(super) fn refuse(&mut self, place: Option<Place>, ways: &'static [Way], text: &str) {
        self.add(place, Weight::Refusal, ways, text);
    }

    /// Records a mistake in a value that need not be understood when Slurm gets the script.
    pub(super) fn leave_to_slurm(&mut self, mistake: Mistake) {
        self.add(Some(mistake.place), Weight::Mistake, WITHOUT_SLURM, &mistake.cause);
    }

    fn add(&mut self, place: Option<Place>, weight: Weight, ways: &'static [Way], text: &str) {
        let Some(place) = place else { return };
        let note = Note { place, weight, ways, text: told(&self.file, place, text).into() };
        let alike = self.all.iter().filter(|other| other.weight == weight && other.ways == ways);
        if alike.count() < MOST_NOTES && !self.all.contains(&note) {
            self.all.push(note);
        }
    }

    pub(super) fn sorted(mut self) -> Self {
        self.all.sort_by_key(|note| note.place);
        self
    }

    pub(super) fn add_to(&self, job: &mut Described, way: Way) -> Result<()> {
        for note in self.all.iter().filter(|note| note.ways.contains(&way)) {
            let list = match note.weight {
                Weight::Warning => &mut job.warnings,
                Weight::Refusal => &mut job.refusals,
                Weight::Mistake => bail!("{}", note.text),
            };
            if list.len() < MOST_NOTES {
                list.push(note.text.clone());
            }
        }
        Ok(())
    }
}
