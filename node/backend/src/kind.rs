//! The list of backends.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use crate::capabilities::Capabilities;
use crate::system::{Manner, System};
use crate::tool::{Tools, User};
use crate::{condor, local, slurm};

/// One of the backends that a site can choose. It dereferences to its [`Capabilities`].
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    capabilities: fn() -> &'static Capabilities,
    open: fn(Manner) -> Option<Arc<dyn System>>,
}

impl Kind {
    /// A new batch system is registered with one more line here.
    pub const ALL: &[Self] = &[
        Self::LOCAL, // The default comes first in every list that users see.
        Self::of::<slurm::Slurm>(),
        Self::of::<condor::Condor>(),
    ];

    pub const LOCAL: Self = Self { capabilities: || &local::CAPABILITIES, open: |_| None };

    const fn of<S: System + 'static>() -> Self {
        Self { capabilities: S::capabilities, open: |manner| Some(Arc::new(S::new(manner))) }
    }

    /// Finds a backend by its word, in any case.
    pub fn named(word: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.word.eq_ignore_ascii_case(word))
    }

    /// Says whether a daemon that gives this word has a batch system. A word of a later release is taken to name one.
    pub fn is_batch_word(word: &str) -> bool {
        Self::named(word).is_none_or(|kind| kind.is_batch())
    }

    /// Returns the means to run its commands, with this config and by default as this user.
    pub fn tools(self, config: Option<PathBuf>, user: User) -> Tools {
        Tools { config_variable: self.batch_system.map(|access| access.config_variable), config, user }
    }

    /// Returns `None` for a backend without a batch system.
    pub(crate) fn open(self, manner: Manner) -> Option<Arc<dyn System>> {
        (self.open)(manner)
    }
}

impl Deref for Kind {
    type Target = Capabilities;

    fn deref(&self) -> &Capabilities {
        (self.capabilities)()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_words_name_their_backends_and_no_word_names_two() {
        for (word, name) in [("local", "this machine"), ("slurm", "Slurm"), ("HTCondor", "HTCondor")] {
            assert_eq!(Kind::named(word).unwrap().name(), name);
        }
        for kind in Kind::ALL {
            assert_eq!(Kind::ALL.iter().filter(|other| other.word == kind.word).count(), 1);
        }
    }
}
