//! The options of one part of a job, from the script, the variables and the command line together.

use std::collections::BTreeMap;
use std::fmt::Display;

use intertie_slurm_syntax::options::usual_name;

use super::notes::{Mistake, Place, mistake};

struct Setting {
    place: Place,
    value: String,
    /// How many options were given before this one.
    turn: usize,
}

/// Each option has the last value that it was given.
#[derive(Default)]
pub(super) struct ComponentOptions {
    settings: BTreeMap<String, Setting>,
    turns: usize,
}

impl ComponentOptions {
    pub(super) fn set(&mut self, name: &str, value: &str, place: Place) {
        let name = usual_name(name);
        // This is the one option whose values add up in sbatch. NONE adds nothing.
        let value = match self.settings.remove(name) {
            Some(old) if name == "mail-type" && value.eq_ignore_ascii_case("none") => old.value,
            Some(old) if name == "mail-type" && !old.value.eq_ignore_ascii_case("none") => {
                old.value + "," + value
            }
            _ => value.into(),
        };
        self.settings.insert(name.into(), Setting { place, value, turn: self.turns });
        self.turns += 1;
    }

    pub(super) fn unset(&mut self, name: &str) {
        self.settings.remove(name);
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &str, Place)> {
        self.settings.iter().map(|(name, setting)| (name.as_str(), setting.value.as_str(), setting.place))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.settings.contains_key(name)
    }

    pub(super) fn place(&self, name: &str) -> Option<Place> {
        self.settings.get(name).map(|setting| setting.place)
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(|setting| setting.value.as_str())
    }

    /// Whether `name` was given, and `other` was not given after it.
    pub(super) fn is_later(&self, name: &str, other: &str) -> bool {
        let turn = |name| self.settings.get(name).map(|setting| setting.turn);
        turn(name) > turn(other)
    }

    pub(super) fn value<T, E: Display>(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Mistake> {
        let Some(setting) = self.settings.get(name) else { return Ok(None) };
        read(&setting.value).map(Some).or_else(|cause| mistake(setting.place, format!("--{name}: {cause}")))
    }

    /// Fails at the place of the last of these options that was given.
    pub(super) fn blame<T>(&self, names: &[&str], cause: impl Into<String>) -> Result<T, Mistake> {
        mistake(names.iter().filter_map(|name| self.place(name)).max().unwrap_or(Place::CommandLine), cause)
    }

    /// Of options that exclude each other, gives the one that counts. The command line prevails over the
    /// script, and here, as in sbatch, the script prevails over a variable. Two from one source are a mistake.
    pub(super) fn prevailing<'a>(&self, names: &[&'a str]) -> Result<Option<&'a str>, Mistake> {
        let rank = |place| match place {
            Place::Variable(_) => 0,
            Place::Line(_) => 1,
            Place::CommandLine => 2,
        };
        let mut given: Vec<_> =
            names.iter().filter_map(|name| Some((rank(self.place(name)?), *name))).collect();
        given.sort();
        match given[..] {
            [.., (lower, one), (higher, other)] if lower == higher => {
                self.blame(&[one, other], format!("--{one} and --{other} exclude each other; keep one"))
            }
            _ => Ok(given.last().map(|(_, name)| *name)),
        }
    }
}
