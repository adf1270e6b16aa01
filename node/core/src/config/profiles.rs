//! Profiles. A profile says how the nodes of a reservation are made into a private cluster, and who may ask for that.

use std::path::PathBuf;

use intertie_policy::{Phase, Resource};
use intertie_protocol::{Charges, Label, Name, Span};

/// The most units of one resource that one cluster can have.
pub const MOST_VALUES: u64 = 4096;

#[derive(Clone, Debug)]
pub struct Profile {
    pub name: Name,
    pub setup: Span,
    pub teardown: Span,
    /// That its pool must have.
    pub attributes: Vec<Name>,
    /// Each list that is given must name the holder.
    pub vos: Option<Vec<Label>>,
    pub sites: Option<Vec<Label>>,
    pub users: Option<Vec<(String, Option<Label>)>>,
    pub charges: Charges,
    pub extras: Vec<ProfileExtra>,
    pub hooks: Hooks,
}

/// A resource that each cluster of a profile gets besides its nodes.
#[derive(Clone, Debug)]
pub struct ProfileExtra {
    pub supply: Supply,
    pub count: u64,
    pub is_per_node: bool,
    pub phase: Phase,
}

/// A resource, with what its units are called.
#[derive(Clone, Debug)]
pub struct Supply {
    pub resource: Resource,
    pub naming: Naming,
}

#[derive(Clone, Debug)]
pub enum Naming {
    Numbers,
    Names(Vec<String>),
    /// With the length of their network's prefix.
    Addresses(u8),
}

/// The admin's programs that build a cluster and take it down.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hooks {
    /// Each a program with its arguments.
    pub setup: Vec<Vec<String>>,
    pub teardown: Vec<Vec<String>>,
    /// Whether jobs enter the network namespace that has the cluster's name.
    pub netns: bool,
    /// Jobs get the folder in it that has the cluster's name.
    pub scratch: Option<PathBuf>,
}
