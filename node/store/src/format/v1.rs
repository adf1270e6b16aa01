//! Format 1, which release 0.1 wrote. Nothing here may change. The order of fields and variants is the layout of the
//! store, and their names are the layout of `intertie-backup/1`. The core's types of the same names say what they mean.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use intertie_protocol::{
    self as protocol, Card, Certificate, Charter, Hash, Invitation, JobId, Name, Proposal, Release, Signed,
    SiteId, Span, Sublease, Tally, Time, VoId,
};

use super::layout::layout;
use super::v1_json::{self as json, Embedded};

pub(super) type About = Embedded<protocol::About, json::About>;
pub(super) type Amount = Embedded<protocol::Amount, json::Amount>;
pub(super) type Blob = Embedded<protocol::Blob, json::Blob>;
pub(super) type Contract = Embedded<protocol::Contract, json::Contract>;
pub(super) type Ending = Embedded<protocol::Ending, json::Ending>;
pub(super) type Listing = Embedded<protocol::Listing, json::Listing>;
pub(super) type Outcome = Embedded<protocol::Outcome, json::Outcome>;
pub(super) type Paper = Embedded<protocol::Paper, json::Paper>;
pub(super) type Shape = Embedded<protocol::Shape, json::Shape>;
pub(super) type Totals = Embedded<protocol::Totals, json::Totals>;
pub(super) type Wish = Embedded<protocol::Wish, json::Wish>;
pub(super) type Task = Embedded<Arc<protocol::Task>, json::Task>;

layout! {
    #[expect(clippy::large_enum_variant, reason = "nearly all records are of the large kinds")]
    enum Record {
        Card(Signed<Card>), Peer(Peer), Paper(Paper), Invitation(Issued), Job(Job), Entry(Entry),
        Charter(Signed<Charter>), Edition(Signed<Charter>), Secret(VoId, [u8; 32]), Release(Signed<Release>),
        Spent(Spent), Listing(SiteId, Option<Listing>), Certificate(Signed<Certificate>), Account(Account),
        Drains(Vec<Drain>), ByRule(Hash), Tenancy(Tenancy), Recovery(Recovery), Archived(Archived),
    }
}

// A job at its home site.
layout! {
    struct Job {
        id: JobId, order: u64, submitted: Time, request: Request, task: Task, state: JobState,
        wait_until: Time, cancelled: bool, attempt: Option<Attempt>, setbacks: u32, note: String, role: Role,
        is_doubted: bool,
    }
    struct Request {
        user: String, vo: VoId, group: String, by_token: bool, confined: bool, name: Option<String>,
        demand: Demand, traits: Traits, duration: Span, at: Option<SiteId>, transit: bool,
        top_price: Option<u64>, rerun: bool, inputs: Option<Blob>, deliveries: Vec<Delivery>,
        joint: Option<Box<Joint>>,
    }
    struct Demand { cpus: u64, nodes: u32, memory: Option<u64>, gpus: u64, spread: Spread }
    struct Spread { most_nodes: u32, grain: u64, exact: bool, each: Amount, is_whole: bool }
    struct Traits { attributes: Vec<Vec<Name>>, speeds: Vec<(u32, u32)>, firm: bool }
    struct Delivery { from: Origin, to: String, append: bool, overwrite: bool }
    #[serde(rename_all = "lowercase")]
    enum Origin { Stdout, Stderr, Output(String) }
    enum JobState { Waiting, Placed, Done(Time), Failed(Time), Cancelled(Time), Lost(Time), Partial(Time) }
    struct Attempt {
        number: u32, contract: Hash, site: SiteId, provider: SiteId, started: Option<Time>,
        outcome: Option<Outcome>,
    }
}

// Split jobs and reservations at their home site.
layout! {
    struct Joint {
        is_split: bool, parts: Vec<(Demand, Option<SiteId>)>, least_cpus: Option<u64>, exchange: u64,
        within: Option<JobId>, is_elastic: bool, reserve: Option<Reserve>,
    }
    struct Reserve {
        from: Time, by: Time, profile: Option<Name>, is_shared: bool, sublease: Option<Signed<Sublease>>,
    }
    enum Role { Single, Whole(Box<Whole>), Part(JobId) }
    struct Whole { parts: Vec<Portion>, confirm_by: Option<Time>, is_called_off: bool, finish: Time }
    struct Portion {
        job: JobId, contract: Hash, site: SiteId, pool: Name, shape: Shape, start: Time, end: Time,
        price: u64, amends: Option<JobId>, state: JobState, started: Option<Time>, ending: Option<Ending>,
        note: String,
    }
}

// Contracts, and what their provider keeps for them.
layout! {
    struct Entry {
        contract: Contract, wish: Wish, task: Option<Task>, slot: Option<Slot>, booked: Option<Slot>,
        reclaim_at: Option<Time>, upstream: Option<Hash>, is_doubted: bool,
    }
    struct Slot { start: Time, end: Time, nodes: Vec<u32> }
    struct Tenancy {
        id: Hash, proposal: Signed<Proposal>, next: Option<Signed<Proposal>>, slot: Slot, after: Span,
        depth: u8, stage: Stage, opened: Option<Time>, cluster: Option<Cluster>,
    }
    enum Stage {
        Granted, Booked, SettingUp, Ready, Open, Closing { ending: Ending, note: String, has_begun: bool },
        TearingDown(Time), HeldBack(String), Over,
    }
    struct Cluster {
        profile: Name, hooks: Hooks, setup: Range<Time>, teardown: Span, assigned: Vec<Assigned>,
    }
    struct Hooks {
        setup: Vec<Vec<String>>, teardown: Vec<Vec<String>>, netns: bool, scratch: Option<PathBuf>,
    }
    struct Assigned { claim: Claim, values: Vec<String>, prefix: Option<u8> }
    struct Claim { resource: Name, phase: Phase, count: u64, units: Vec<Range<u64>> }
    enum Phase { Setup, Run, Teardown, Always }
}

// Partners, accounts and the state of the site itself.
layout! {
    struct Peer { certificates: Vec<Signed<Certificate>>, about: About }
    struct Issued { invitation: Signed<Invitation>, used_by: Option<SiteId> }
    struct Spent { vo: VoId, group: String, hour: Time, time: Tally }
    struct Account {
        partner: SiteId, lent: Totals, borrowed: Totals, drawn: Vec<(Hash, Drawn)>, last: Option<Hash>,
    }
    struct Drawn { since: Time, cpu_ms: u64, gpu_ms: u64 }
    struct Drain { pool: Option<Name>, guests_only: bool }
    struct Recovery {
        is_due: bool, since: Time, heard: BTreeSet<SiteId>, revoked: u32, addresses: Vec<String>,
    }
    struct Archived { partner: SiteId, before: Time, lapsed: Time, lent: Totals, borrowed: Totals }
}
