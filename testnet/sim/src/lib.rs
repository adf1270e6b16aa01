//! Intertie sites in a simulated world, where everything follows from one seed.
//!
//! A [`World`] runs the production state machine of each site's [`Plan`], and shows every [`Fact`] to an [`Observer`].
//! [`faults`] adds scripts of what users do and what goes wrong, and a checker for each promise.
//!
//! This crate is internal to Intertie, and its items may change in any release.

pub mod faults;
mod world;

pub use self::world::{
    Answer, Build, Disk, Fact, Observer, Plan, Program, START, SharedCards, Trouble, Weather, Wire, World,
    scaled,
};
