//! Converts between the newest format and the core's types.
//!
//! If this stops compiling because the core has a new field or variant, do not add it to a released format. Define the
//! type anew in the next format, with an upgrade from the old one, and name that type here.

use std::marker::PhantomData;
use std::sync::Arc;

use intertie_core as site;
use intertie_policy as policy;
use intertie_protocol::{Feature, Features, Task};
use intertie_slurm_syntax::array::TaskIndices;
use intertie_slurm_syntax::series;

use super::mirror::{Mirror, mirror, verbatim};
use super::v1_json::Embedded;
use super::{v1, v2};

mirror! { enum v2::Record = site::Record {
    Card(card), Peer(peer), Paper(paper), Invitation(issued), Job(job), Entry(entry), Charter(charter),
    Edition(charter), Secret(vo, secret), Release(release), Spent(spent), Listing(site, listing),
    Certificate(certificate), Account(account), Drains(drains), ByRule(offer), Reservation(reservation),
    Recovery(recovery), Archived(archived), Features(features), PeopleKey(vo, key), Lines(lines),
    Saving(saving), WriteOff(write_off), Subleased(subleased), Stance(stance), Plea(id, plea),
    TasksRun(contract, tasks),
} }
mirror! { struct v2::Stance = site::Stance { vo, promised, has_left, former_homes } }
mirror! { struct v2::Drain = site::Drain { pool, guests_only, window } }
mirror! { struct v2::Saving = site::Saving { hour, opened, jobs, saved, unplanned, impossible } }
mirror! { struct v2::WriteOff = site::WriteOff { partner, since, contracts, cost } }
mirror! { struct v2::Subleased = site::Subleased { sublease, reservation, is_revoked, is_over } }
mirror! { struct v2::Job = site::Job {
    id, order, submitted, request, task, state, wait_until, cancelled, attempt, setbacks, note, role,
    is_doubted, is_held, batch_id, is_left_in_slurm, last_words, grouping, unmet, lacks_results, own_inputs,
    evictions, is_resuming,
} }
mirror! { struct v2::Request = site::Request {
    user, vo, group, by_token, confined, name, demand, traits, duration, at, transit, top_price, rerun,
    inputs, deliveries, joint: coallocation, is_isolated, features, number, begin, hold, personal, disk,
    dependency, trees, input_tree, modules, has_outbound,
} }
mirror! { struct v2::InputTree = intertie_protocol::InputTree { tree, is_shared } }
mirror! { struct v2::Dependency = site::Dependency { conditions, is_any, sources } }
mirror! { enum v2::Condition = site::Condition {
    Started(job, delay), Succeeded(job), Ended(job), Failed(job), Corresponding(job), Singleton,
} }
mirror! { enum v2::Grouping = site::Grouping { Alone, Array(array), Task(place), Bundle(bundle) } }
mirror! { struct v2::Array = site::Array {
    spec, round, kept_from, unmade, ended, rest, started, timed, bundles, is_unbundled, noted, has_lost_for_good,
} }
mirror! { struct v2::ArraySpec = site::ArraySpec { series, at_once, streams, chdir, has_lines } }
mirror! { struct v2::Series = series::Series { name, user, first, indices } }
mirror! { struct v2::Streams = series::Streams { input, output, error, append } }
mirror! { struct v2::TaskCounts = site::TaskCounts { waiting, running, done, failed, cancelled, lost, partial } }
mirror! { struct v2::TaskPlace = site::TaskPlace { array, position, index, round, is_bundled } }
mirror! { struct v2::Bundled = site::Bundled { array, positions, cancelled, is_closed } }
mirror! { struct v2::Lines = site::Lines { array, first, lines } }
mirror! { struct v2::Personal = site::Personal {
    uid, mandate, binding, is_delivered, script, batch_options, slurm_id, after,
} }
mirror! { struct v2::After = site::After { scripts, is_any } }
mirror! { struct v2::SlurmId = site::SlurmId { job, index } }
mirror! { enum v2::Binding = site::Binding { Portable, Home, Slurm } }
mirror! { struct v2::Entry = site::Entry {
    contract, wish, task, slot, booked, reclaim_at, upstream, is_doubted, dismissal, is_written_off,
} }

mirror! { struct v1::Demand = policy::Demand { cpus, nodes, memory, gpus, spread } }
mirror! { struct v1::Spread = policy::Spread { most_nodes, grain, exact, each, is_whole } }
mirror! { struct v1::Traits = policy::Traits { attributes, speeds, firm } }
mirror! { struct v1::Delivery = site::Delivery { from, to, append, overwrite } }
mirror! { enum v1::Origin = site::Origin { Stdout, Stderr, Output(name) } }
mirror! { enum v1::JobState = site::JobState {
    Waiting, Placed, Done(at), Failed(at), Cancelled(at), Lost(at), Partial(at),
} }
mirror! { struct v1::Attempt = site::Attempt { number, contract, site, provider, started, outcome } }
mirror! { struct v1::Joint = site::CoallocationSpec {
    is_split, parts, least_cpus, exchange, within, is_elastic, reserve,
} }
mirror! { struct v1::Reserve = site::Reserve { from, by, profile, is_shared, sublease } }
mirror! { struct v1::Whole = site::Coallocation { parts, confirm_by, is_called_off, finish } }
mirror! { struct v1::Portion = site::SubJob {
    job, contract, site, pool, shape, start, end, price, amends, state, started, ending, note,
} }
mirror! { struct v1::Slot = policy::Slot { start, end, nodes } }
mirror! { struct v1::Tenancy = site::HostedReservation {
    id, proposal, next, slot, after, depth, stage, opened, cluster,
} }
mirror! { enum v1::Stage = site::Stage {
    Granted, Booked, SettingUp, Ready, Open, Closing { ending, note, has_begun }, TearingDown(at),
    HeldBack(why), Over,
} }
mirror! { struct v1::Cluster = site::Cluster { profile, hooks, setup, teardown, assigned } }
mirror! { struct v1::Hooks = site::Hooks { setup, teardown, netns, scratch } }
mirror! { struct v1::Assigned = site::Assigned { claim, values, prefix } }
mirror! { struct v1::Claim = policy::Claim { resource, phase, count, units } }
mirror! { enum v1::Phase = policy::Phase { Setup, Run, Teardown, Always } }
mirror! { struct v1::Peer = site::Peer { certificates, about } }
mirror! { struct v1::Issued = site::Issued { invitation, used_by } }
mirror! { struct v1::Spent = site::Spent { vo, group, hour, time } }
mirror! { struct v1::Account = site::PartnerBalance { partner, lent, borrowed, drawn, last } }
mirror! { struct v1::Drawn = site::Drawn { since, cpu_ms, gpu_ms } }
mirror! { struct v1::Recovery = site::Recovery { is_due, since, heard, revoked, addresses } }
mirror! { struct v1::Archived = site::Archived { partner, before, lapsed, lent, borrowed } }

verbatim!(Features, intertie_protocol::Plea, TaskIndices, std::ops::Range<u32>);

impl<T: Clone, Names> Mirror<T> for Embedded<T, Names> {
    fn of(core: &T) -> Self {
        Self(core.clone(), PhantomData)
    }

    fn into_core(self) -> T {
        self.0
    }
}

impl Mirror<Arc<Task>> for v2::Task {
    fn of(core: &Arc<Task>) -> Self {
        // Every field is named, because a new one would be outside the task's own encoding, as the extras are.
        let Task { salt: _, command: _, env: _, outputs: _, parts: _, is_virtual: _, extras } = &**core;
        Self { plain: Mirror::of(core), extras: extras.clone() }
    }

    fn into_core(self) -> Arc<Task> {
        let mut task = self.plain.0;
        Arc::make_mut(&mut task).extras = self.extras;
        task
    }
}

impl Mirror<Feature> for v2::Feature {
    fn of(core: &Feature) -> Self {
        Self(*core)
    }

    fn into_core(self) -> Feature {
        self.0
    }
}

/// The stored variants keep the names that backups of format 1 have.
impl Mirror<site::Role> for v1::Role {
    fn of(core: &site::Role) -> Self {
        match core {
            site::Role::Single => Self::Single,
            site::Role::Coallocation(booked) => Self::Whole(Mirror::of(booked)),
            site::Role::SubJob(owner) => Self::Part(*owner),
        }
    }

    fn into_core(self) -> site::Role {
        match self {
            Self::Single => site::Role::Single,
            Self::Whole(booked) => site::Role::Coallocation(booked.into_core()),
            Self::Part(owner) => site::Role::SubJob(owner),
        }
    }
}
