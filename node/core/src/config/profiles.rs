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
    /// The attributes that a pool must have for this profile.
    pub attributes: Vec<Name>,
    /// The VOs, home sites and users that may ask for the profile. The holder must be in every list that is given.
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
    /// The units are IPv4 addresses. The number is the length of their network's prefix.
    Addresses(u8),
}

/// The admin's programs that build a cluster and take it down.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hooks {
    /// The commands that set a cluster up. Each command is a program with its arguments.
    pub setup: Vec<Vec<String>>,
    pub teardown: Vec<Vec<String>>,
    /// Whether jobs enter the network namespace that has the cluster's name.
    pub netns: bool,
    /// The folder for scratch space. A cluster's jobs get the subfolder that has the cluster's name.
    pub scratch: Option<PathBuf>,
}
