//! What a site can do for a job beyond what the first release could. Each site lists its features to its partners, so
//! a job's home knows beforehand where the job can run.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Card, Invalid, Name, Reach, Signed, SiteId};

/// Something that a job may need of its host. On the wire a feature is its name, so that a site can read a list that
/// holds features of later releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// The job's files are those of a submit folder.
    Folder,
    /// That folder is sure to appear at its own absolute path, which takes a sandbox.
    SamePath,
    /// The inputs hold symbolic links.
    Links,
    /// Outputs are selected by patterns.
    Patterns,
    /// Standard input is streamed from home.
    Stdin,
    /// The job gets a signal before its time limit.
    Signal,
    /// A variable is not UTF-8.
    RawVariables,
    /// The site can vouch for a VO whose charter has its people's names encrypted. No job needs this.
    SealedPeople,
    /// The job books room on the host's disk.
    Disk,
    /// The job names a kind of GPU, in a pool whose nodes have several.
    GpuKind,
}

impl Feature {
    pub const ALL: [Self; 10] = [
        Self::Folder,
        Self::SamePath,
        Self::Links,
        Self::Patterns,
        Self::Stdin,
        Self::Signal,
        Self::RawVariables,
        Self::SealedPeople,
        Self::Disk,
        Self::GpuKind,
    ];
    /// The most that one site may list.
    pub const MOST: usize = 128;

    pub fn name(self) -> &'static str {
        match self {
            Self::Folder => "folder",
            Self::SamePath => "same-path",
            Self::Links => "links",
            Self::Patterns => "patterns",
            Self::Stdin => "stdin",
            Self::Signal => "signal",
            Self::RawVariables => "raw-variables",
            Self::SealedPeople => "sealed-people",
            Self::Disk => "disk",
            Self::GpuKind => "gpu-kind",
        }
    }

    /// The first release that has the feature.
    pub fn since(self) -> &'static str {
        "0.2.0"
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|feature| feature.name() == name)
    }

    pub fn names(features: impl IntoIterator<Item = Self>) -> Vec<Name> {
        features.into_iter().map(|feature| feature.name().parse().expect("it is a name")).collect()
    }
}

/// What a site tells a partner of its own features, and of those of the hosts that it passes jobs on to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features {
    /// The sender's card, with its list of features.
    pub card: Signed<Card>,
    /// Orders the messages that have the same card.
    pub revision: u64,
    /// For each host, those of its features that every site on the way can pass on.
    pub beyond: Vec<(SiteId, Vec<Name>)>,
}

impl Features {
    pub fn check(&self) -> Result<(), Invalid> {
        let is_short = |(_, names): &(SiteId, Vec<Name>)| names.len() <= Feature::MOST;
        let is_small = self.beyond.len() <= Reach::MOST && self.beyond.iter().all(is_short);
        require(is_small, "a list of features is too long")
    }

    /// The features of the sender itself, or of a host beyond it.
    pub fn of(&self, host: SiteId) -> &[Name] {
        if host == self.card.signer() {
            return &self.card.features;
        }
        self.beyond.iter().find(|(site, _)| *site == host).map_or(&[], |(_, names)| names)
    }
}
