//! Takes contracts, jobs, reservations and agreements through each of their transitions and deadlines, one step at a time.
//!
//! The tests play the backend themselves, and choose which messages are lost. Random faults are the simulator's job.

#![allow(clippy::unwrap_used)]

mod agreements;
mod arrays;
mod batch_system;
mod consumer;
mod dependencies;
mod evictions;
mod federation;
mod gossip;
mod jobs;
mod placement;
mod provider;
mod reservations;
mod restarts;
mod transit;
mod vos;
