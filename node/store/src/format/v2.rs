//! Format 2, which release 0.2 writes, and the upgrade from format 1. It adds to jobs, contracts and drains, and has
//! further kinds of record. Nothing here may change once it is released.

use std::ops::Range;

use intertie_protocol::{
    self as protocol, Card, Certificate, Charter, Extra, Features, Hash, JobId, Name, Plea, Release, Signed,
    SiteId, Span, Sublease, Time, VoId,
};
use intertie_slurm_syntax::array::TaskIndices;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::layout::layout;
use super::v1::{
    self, Account, Archived, Attempt, Blob, Contract, Delivery, Demand, Issued, JobState, Joint, Listing,
    Paper, Peer, Recovery, Role, Slot, Spent, Tenancy, Traits, Wish,
};

layout! {
    #[expect(clippy::large_enum_variant, reason = "nearly all records are of the large kinds")]
    enum Record {
        Card(Signed<Card>), Peer(Peer), Paper(Paper), Invitation(Issued), Job(Job), Entry(Entry),
        Charter(Signed<Charter>), Edition(Signed<Charter>), Secret(VoId, [u8; 32]), Release(Signed<Release>),
        Spent(Spent), Listing(SiteId, Option<Listing>), Certificate(Signed<Certificate>), Account(Account),
        Drains(Vec<Drain>), ByRule(Hash), Reservation(Tenancy), Recovery(Recovery), Archived(Archived),
        Features(Features), PeopleKey(VoId, [u8; 32]), Lines(Lines), Saving(Saving), WriteOff(WriteOff),
        Subleased(Subleased), Stance(Stance), Plea(Hash, Option<Plea>), TasksRun(Hash, u32),
    }
    struct Stance { vo: VoId, promised: Time, has_left: bool, former_homes: Vec<(SiteId, Time)> }
    struct Drain { pool: Option<Name>, guests_only: bool, window: Option<Range<Time>> }
    struct Saving { hour: Time, opened: Time, jobs: u64, saved: Span, unplanned: u64, impossible: u64 }
    struct WriteOff { partner: SiteId, since: Time, contracts: Option<Vec<Hash>>, cost: u64 }
    struct Subleased { sublease: Signed<Sublease>, reservation: JobId, is_revoked: bool, is_over: bool }
    struct Job {
        id: JobId, order: u64, submitted: Time, request: Request, task: Task, state: JobState,
        wait_until: Time, cancelled: bool, attempt: Option<Attempt>, setbacks: u32, note: String, role: Role,
        is_doubted: bool, is_held: bool, batch_id: Option<u32>, is_left_in_slurm: bool, last_words: String,
        grouping: Grouping, unmet: Vec<Condition>, lacks_results: bool, own_inputs: Option<Blob>,
        evictions: u32, is_resuming: bool,
    }
    struct Request {
        user: String, vo: VoId, group: String, by_token: bool, confined: bool, name: Option<String>,
        demand: Demand, traits: Traits, duration: Span, at: Option<SiteId>, transit: bool,
        top_price: Option<u64>, rerun: bool, inputs: Option<Blob>, deliveries: Vec<Delivery>,
        joint: Option<Box<Joint>>, is_isolated: bool, features: Vec<Feature>, number: Option<u32>,
        begin: Option<Time>, hold: bool, personal: Option<Box<Personal>>, disk: Option<u64>,
        dependency: Option<Box<Dependency>>, trees: Vec<Blob>, input_tree: Option<InputTree>, modules: Vec<String>,
        has_outbound: bool,
    }
    struct InputTree { tree: Blob, is_shared: bool }
    struct Dependency { conditions: Vec<Condition>, is_any: bool, sources: Vec<JobId> }
    enum Condition { Started(JobId, Span), Succeeded(JobId), Ended(JobId), Failed(JobId), Corresponding(JobId), Singleton }
    enum Grouping { Alone, Array(Box<Array>), Task(TaskPlace), Bundle(Box<Bundled>) }
    struct Array {
        spec: ArraySpec, round: u32, kept_from: u32, unmade: Vec<Range<u32>>, ended: TaskCounts,
        rest: Option<(JobState, String)>, started: Option<Time>, timed: (u32, Span), bundles: u32, is_unbundled: bool,
        noted: u32, has_lost_for_good: bool,
    }
    struct ArraySpec {
        series: Series, at_once: Option<u32>, streams: Option<Streams>, chdir: Option<String>, has_lines: bool,
    }
    /// The indices are stored as runs. Each has its first index, its last and the step between them.
    struct Series { name: String, user: String, first: u32, indices: Option<TaskIndices> }
    struct Streams { input: Option<String>, output: Option<String>, error: Option<String>, append: bool }
    struct TaskCounts { waiting: u32, running: u32, done: u32, failed: u32, cancelled: u32, lost: u32, partial: u32 }
    struct TaskPlace { array: JobId, position: u32, index: u32, round: u32, is_bundled: bool }
    struct Bundled { array: JobId, positions: Vec<u32>, cancelled: Vec<u32>, is_closed: bool }
    struct Lines { array: JobId, first: u32, lines: Vec<String> }
    struct Personal {
        uid: Option<u32>, mandate: Option<Hash>, binding: Binding, is_delivered: bool, script: Option<Hash>,
        batch_options: Vec<String>, slurm_id: Option<SlurmId>, after: After,
    }
    struct After { scripts: Vec<SlurmId>, is_any: bool }
    struct SlurmId { job: u32, index: Option<u32> }
    enum Binding { Portable, Home, Slurm }
    struct Entry {
        contract: Contract, wish: Wish, task: Option<Task>, slot: Option<Slot>, booked: Option<Slot>,
        reclaim_at: Option<Time>, upstream: Option<Hash>, is_doubted: bool, dismissal: Option<String>,
        is_written_off: bool,
    }
    /// The protocol's encoding of a task leaves out its extras, so they are stored beside it.
    struct Task { plain: v1::Task, extras: Vec<Extra> }
}

/// A feature is stored as its name, so that the protocol is free to reorder its list.
pub(super) struct Feature(pub(super) protocol::Feature);

impl Serialize for Feature {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.name().serialize(to)
    }
}

impl<'de> Deserialize<'de> for Feature {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let name = String::deserialize(from)?;
        let unknown = || D::Error::custom(format!("a job needs the unknown feature `{name}`"));
        protocol::Feature::named(&name).map(Self).ok_or_else(unknown)
    }
}

impl From<v1::Record> for Record {
    fn from(old: v1::Record) -> Self {
        match old {
            v1::Record::Card(card) => Self::Card(card),
            v1::Record::Peer(peer) => Self::Peer(peer),
            v1::Record::Paper(paper) => Self::Paper(paper),
            v1::Record::Invitation(issued) => Self::Invitation(issued),
            v1::Record::Job(job) => Self::Job(job.into()),
            v1::Record::Entry(entry) => Self::Entry(entry.into()),
            v1::Record::Charter(charter) => Self::Charter(charter),
            v1::Record::Edition(charter) => Self::Edition(charter),
            v1::Record::Secret(vo, secret) => Self::Secret(vo, secret),
            v1::Record::Release(release) => Self::Release(release),
            v1::Record::Spent(spent) => Self::Spent(spent),
            v1::Record::Listing(site, listing) => Self::Listing(site, listing),
            v1::Record::Certificate(certificate) => Self::Certificate(certificate),
            v1::Record::Account(account) => Self::Account(account),
            v1::Record::Drains(drains) => Self::Drains(drains.into_iter().map(Drain::from).collect()),
            v1::Record::ByRule(offer) => Self::ByRule(offer),
            v1::Record::Tenancy(tenancy) => Self::Reservation(tenancy),
            v1::Record::Recovery(recovery) => Self::Recovery(recovery),
            v1::Record::Archived(archived) => Self::Archived(archived),
        }
    }
}

impl From<v1::Job> for Job {
    fn from(old: v1::Job) -> Self {
        Self {
            id: old.id,
            order: old.order,
            submitted: old.submitted,
            own_inputs: old
                .request
                .inputs
                .as_ref()
                .map(|inputs| super::v1_json::Embedded(inputs.0, inputs.1)),
            request: old.request.into(),
            task: old.task.into(),
            state: old.state,
            wait_until: old.wait_until,
            cancelled: old.cancelled,
            attempt: old.attempt,
            setbacks: old.setbacks,
            note: old.note,
            role: old.role,
            is_doubted: old.is_doubted,
            is_held: false,
            batch_id: None,
            is_left_in_slurm: false,
            last_words: String::new(),
            grouping: Grouping::Alone,
            unmet: vec![],
            lacks_results: false,
            evictions: 0,
            is_resuming: false,
        }
    }
}

impl From<v1::Request> for Request {
    fn from(old: v1::Request) -> Self {
        Self {
            user: old.user,
            vo: old.vo,
            group: old.group,
            by_token: old.by_token,
            confined: old.confined,
            name: old.name,
            demand: old.demand,
            traits: old.traits,
            duration: old.duration,
            at: old.at,
            transit: old.transit,
            top_price: old.top_price,
            rerun: old.rerun,
            inputs: old.inputs,
            deliveries: old.deliveries,
            joint: old.joint,
            is_isolated: false,
            features: vec![],
            number: None,
            begin: None,
            hold: false,
            personal: None,
            disk: None,
            dependency: None,
            trees: vec![],
            input_tree: None,
            modules: vec![],
            has_outbound: false,
        }
    }
}

impl From<v1::Entry> for Entry {
    fn from(old: v1::Entry) -> Self {
        Self {
            contract: old.contract,
            wish: old.wish,
            task: old.task.map(Task::from),
            slot: old.slot,
            booked: old.booked,
            reclaim_at: old.reclaim_at,
            upstream: old.upstream,
            dismissal: None,
            is_written_off: false,
            is_doubted: old.is_doubted,
        }
    }
}

impl From<v1::Task> for Task {
    fn from(plain: v1::Task) -> Self {
        Self { plain, extras: vec![] }
    }
}

impl From<v1::Drain> for Drain {
    fn from(v1::Drain { pool, guests_only }: v1::Drain) -> Self {
        Self { pool, guests_only, window: None }
    }
}
