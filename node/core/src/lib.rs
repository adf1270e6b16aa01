//! The state machine of a site. It has no socket, disk, clock or ambient randomness. Events and commands go in with the
//! time, and records and outputs come out. The daemon and the simulator drive this same code.
//!
//! A driver must keep one rule: it carries out no output until every record that was taken before or with that output is
//! durable.
//!
//! The state machine is made of small machines. Each machine has a module, keeps its fields private, and may use only the
//! machines that come before it in `base` and `state`. When the other machines must hear of something, it notes a fact, and
//! `router` hands that fact on.
//!
//! This is a part of the `intertie` program, and promises no interface of its own.

#![doc(hidden)]

mod accounts;
mod adverts;
mod agreements;
mod base;
mod capacity;
mod coallocations;
mod config;
mod consumer;
mod context;
mod contracts;
mod deadlines;
mod eligibility;
mod facts;
mod ids;
mod interface;
mod jobs;
mod links;
mod paths;
mod peers;
mod provider;
mod queries;
mod records;
mod recovery;
mod restore;
mod router;
mod routes;
mod site;
mod standing;
mod state;
mod table;
mod timers;
mod transit;
mod vos;

pub use agreements::{AgreementVersions, Invite, OfferStatus};
pub use capacity::VERDICT_LASTS;
pub use coallocations::{Resizing, Sublet};
pub use config::{
    Billing, Discovery, Federation, Hooks, Identity, Leases, Limits, MOST_VALUES, Naming, Probing, Profile,
    ProfileExtra, SiteConfig, SiteRule, StandingRule, Supply,
};
pub use deadlines::TAIL;
pub use interface::{
    Arrival, Availability, DiskRoom, Dropped, Effects, Event, Gathered, Launch, Output, Plan, Question,
    StoreReader, Submitter, Survey, Vista,
};
pub use jobs::{ArraySubmission, JUST_SUBMITTED, Rejection, STAYS_AWAY, Submission, Verdict, id_for_key};
pub use links::{LinkState, SMALLEST_PROBE};
pub use peers::Contact;
pub use queries::{Booked, PeerState, Source, TreeSource, direction};
pub use records::{
    After, Archived, Array, ArraySpec, Assigned, Attempt, Binding, Bundled, Cluster, Coallocation,
    CoallocationSpec, Condition, Delivery, Dependency, Drain, Drawn, Entry, Grouping, HostedReservation,
    Issued, Job, JobState, Lines, Origin, PartnerBalance, Peer, Personal, Record, Recovery, Request, Reserve,
    Role, Saving, SlurmId, Spent, Stage, Stance, SubJob, Subleased, TaskCounts, TaskPlace, WriteOff,
    is_bundle, task_id,
};
pub use router::command;
pub use site::Site;
pub use state::State;
pub use vos::Governor;
