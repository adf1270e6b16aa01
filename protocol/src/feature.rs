//! What a site can do for a job beyond what the first release could. Each site lists its features to its partners, so
//! a job's home knows beforehand where the job can run.

use crate::Name;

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
    /// Several tasks of an array run under one contract.
    Bundles,
    /// The job brings folders that travel as trees. A site that has this also gives large files in pieces.
    Trees,
    /// The job has a tree in place of its host's system.
    Images,
    /// The job loads modules of its host's.
    Modules,
    /// The job connects to other machines.
    Outbound,
    /// The job has its files at paths within its image.
    Places,
    /// The job has a terminal.
    Terminal,
    /// The site answers questions about a running job's folder. No job needs this.
    Looks,
    /// The site fetches cards and probes links only as they are needed. No job needs this.
    OnDemand,
    /// The site reads charters with an heir, floors or monthly budgets, and reports its demand to a VO's keeper.
    Governance,
    /// The job may be evicted from an opportunistic pool, or goes on with the files that an eviction has left.
    Eviction,
}

impl Feature {
    pub const ALL: [Self; 21] = [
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
        Self::Bundles,
        Self::Trees,
        Self::Images,
        Self::Modules,
        Self::Outbound,
        Self::Places,
        Self::Terminal,
        Self::Looks,
        Self::OnDemand,
        Self::Governance,
        Self::Eviction,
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
            Self::Bundles => "bundles",
            Self::Trees => "trees",
            Self::Images => "images",
            Self::Modules => "modules",
            Self::Outbound => "outbound",
            Self::Places => "places",
            Self::Terminal => "terminal",
            Self::Looks => "looks",
            Self::OnDemand => "on-demand",
            Self::Governance => "governance",
            Self::Eviction => "eviction",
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
