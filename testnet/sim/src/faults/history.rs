//! What happened under one seed, counted and in words.

use intertie_core::{Binding, Entry, HostedReservation, Job, JobState, Output, Record, Role, Stage};
use intertie_protocol::{Gossip, Group, Message, Paper, Progress, SiteId, Time};

use super::Counts;
use crate::world::{Answer, Build, Fact, Plan, START, Weather};

const MOST_LINES: usize = 60;
/// The mark on those lines of the history that may bear on any violation.
const FAULT: &str = "! ";

pub(super) struct History {
    names: Vec<(SiteId, String)>,
    narrate: bool,
    /// How often the VO that spans the sites has changed its keeper.
    handovers: u32,
    pub(super) lines: Vec<String>,
    pub(super) counts: Counts,
}

impl History {
    pub(super) fn new(plans: &[Plan], weather: Weather, narrate: bool) -> Self {
        let names = plans.iter().map(|plan| (plan.id(), plan.name().to_string())).collect();
        let mut history = Self {
            names,
            narrate,
            handovers: 0,
            lines: vec![format!("{FAULT}{weather:.2?}")],
            counts: Counts::new(),
        };
        for (site, plan) in plans.iter().enumerate() {
            history.note(START, site, None, || {
                format!("has a clock {} ahead, and takes up to {} to sync", plan.skew, plan.slowness)
            });
        }
        history
    }

    /// Counts and narrates something that is done to a site.
    pub(super) fn note(
        &mut self,
        now: Time,
        site: usize,
        kind: Option<&'static str>,
        words: impl FnOnce() -> String,
    ) {
        kind.into_iter().for_each(|kind| *self.counts.entry(kind).or_default() += 1);
        if self.narrate {
            self.push(now, site, &format!("{FAULT}{}", words()));
        }
    }

    fn push(&mut self, now: Time, site: usize, words: &str) {
        self.lines.push(format!("{:10.3} {:5} {words}", (now - START).as_seconds(), self.names[site].1));
    }

    pub(super) fn see(&mut self, now: Time, site: usize, fact: &Fact) {
        let mut count = |kind| *self.counts.entry(kind).or_default() += 1;
        match fact {
            Fact::Crashed => count("crashes"),
            Fact::Reloaded(_) => count("reloads"),
            Fact::Heard(_, Message::Recollection(answer)) => {
                answer.contracts.iter().for_each(|_| count("contracts recalled"))
            }
            Fact::Heard(_, Message::Release(_) | Message::Report(_)) => count("releases of allowances"),
            Fact::Heard(_, Message::Gossip(Gossip::Compare(_))) => count("steps in comparing directories"),
            Fact::Heard(_, Message::Gossip(Gossip::Supply(_))) => count("requests for cards answered"),
            Fact::Heard(_, Message::Measure(_)) => count("requests to measure links"),
            Fact::Heard(_, Message::Plea(_)) => count("managers' requests heard"),
            Fact::Dropped(_) => count("messages dropped as unauthorised"),
            Fact::Heard(_, Message::Refuse { .. }) => count("refusals"),
            Fact::Heard(..) => count("messages"),
            Fact::Discarded(_) => count("scripts taken back from a batch system"),
            Fact::Ran(..) => count("tasks run in a bundle"),
            Fact::Peeked(_) => count("bundles that handed back tasks while they ran"),
            Fact::Spoke(Output::Gather(_)) => count("gatherings of results"),
            Fact::Reserved(_) => count("reservations at batch systems"),
            Fact::Built(_, Build::Begun(_)) => count("set-ups of clusters"),
            Fact::Spoke(Output::Booked(_, Err(_))) => count("bookings refused or called off"),
            Fact::Spoke(Output::Launch(launch)) => {
                (launch.permit.fellows.len() > 1).then(|| count("launches of a part of a split job"));
                launch.reservation.iter().for_each(|_| count("launches in a reservation"));
                if !launch.task.extras.is_empty() && launch.own.is_none() {
                    count("launches at a partner with extras");
                }
                if let Some(job) = &launch.own {
                    match job.request.binding() {
                        Binding::Portable => {}
                        Binding::Home => count("launches of a home-bound job"),
                        Binding::Slurm => count("scripts given to a batch system"),
                    }
                }
            }
            Fact::Spoke(Output::Withdraw(_)) => count("withdrawals from a backend"),
            Fact::Began(proposal, _) => {
                count(if proposal.signer() == proposal.provider {
                    "starts at home"
                } else {
                    "starts at a partner"
                });
                (proposal.hops() > 1).then(|| count("starts at the end of a chain"));
                (proposal.hops() > 2).then(|| count("starts after three hops or more"));
                (proposal.attempt > 1).then(|| count("starts of a later attempt"));
            }
            Fact::Wrote(records) => {
                let lost =
                    |record: &&Record| matches!(record, Record::Job(Job { state: JobState::Lost(_), .. }));
                let preempted = |record: &&Record| matches!(record, Record::Entry(entry) if entry.reclaim_at.is_some() && !entry.is_live());
                records.iter().filter(preempted).for_each(|_| count("notices of preemption"));
                let evicted = |record: &&Record| {
                    matches!(record, Record::Entry(Entry { contract, .. }) if contract.received.is_some()
                        && contract.receipt.as_ref().is_some_and(|receipt| contract.proposal.was_evicted(&receipt.outcome)))
                };
                records.iter().filter(evicted).for_each(|_| count("evictions"));
                let written_off =
                    |record: &&Record| matches!(record, Record::Entry(entry) if entry.is_written_off);
                records.iter().filter(written_off).for_each(|_| count("contracts written off"));
                records.iter().filter(lost).for_each(|_| count("jobs lost"));
                for record in *records {
                    if let Record::Charter(charter) = record
                        && charter.keeper == self.names[site].0
                        && charter.handovers > self.handovers
                    {
                        self.handovers = charter.handovers;
                        let is_heir = charter.version > intertie_policy::LEAP && charter.handovers == 1;
                        count(if is_heir { "VOs taken over by an heir" } else { "VOs handed over" });
                    }
                }
                records.iter().filter_map(kind_of_booking).for_each(&mut count);
                records.iter().filter_map(|record| kind_of_paper(record, self.names[site].0)).for_each(count);
            }
            _ => {}
        }
        if self.narrate {
            self.words(fact).iter().for_each(|words| self.push(now, site, words));
        }
    }

    fn name(&self, site: SiteId) -> &str {
        self.names.iter().find(|(id, _)| *id == site).map_or("a stranger", |(_, name)| name)
    }

    fn words(&self, fact: &Fact) -> Vec<String> {
        vec![match fact {
            Fact::Wrote(records) => return records.iter().filter_map(|record| self.record(record)).collect(),
            Fact::Spoke(Output::Send(to, sent)) => format!("sends to {}: {}", self.name(*to), message(sent)),
            Fact::Heard(from, heard) => format!("hears from {}: {}", self.names[*from].1, message(heard)),
            Fact::Spoke(Output::Launch(launch)) => {
                format!("launches contract {}", launch.proposal.id().short())
            }
            Fact::Spoke(Output::Stop { contract, .. }) => format!("stops contract {}", contract.short()),
            Fact::Spoke(Output::Purge(contract)) => format!("purges contract {}", contract.short()),
            Fact::Spoke(Output::Withdraw(contract)) => format!("withdraws contract {}", contract.short()),
            Fact::Reserved(contract) => format!("reserves nodes for contract {}", contract.short()),
            Fact::Discarded(job) => format!("takes back the script of job {}", job.short()),
            Fact::Built(id, build) => format!("has cluster {} {build:?}", id.short()),
            Fact::Surveyed(survey, _) => {
                format!("finds {} nodes taken; outage: {:?}", survey.load.taken.len(), survey.outage)
            }
            Fact::Ran(task, time, ending) => {
                format!("has run job {} for {}: {ending:?}", task.short(), time.end - time.start)
            }
            Fact::Peeked(contract) => {
                format!("sees that contract {} starts no further member", contract.short())
            }
            Fact::Asked(..)
            | Fact::Spoke(_)
            | Fact::Stepped(..)
            | Fact::Restored(_)
            | Fact::DiskLow(_)
            | Fact::DiskRoom(_) => {
                return vec![];
            }
            Fact::Told(Answer::Cancelled(job)) => format!("confirms the cancel of job {}", job.short()),
            Fact::Told(Answer::Held(job)) => format!("confirms the hold of job {}", job.short()),
            Fact::Told(Answer::Submitted(job)) => format!("tells its user of job {}", job.short()),
            Fact::Dropped(why) => format!("drops a message: {why}"),
            Fact::Began(proposal, _) => {
                format!("STARTS job {} under contract {}", proposal.job.short(), proposal.id().short())
            }
            Fact::Finished(proposal, outcome) => {
                format!("sees contract {} end: {:?}", proposal.id().short(), outcome.ending)
            }
            Fact::Crashed => format!("{FAULT}crashes"),
            Fact::Started(policy, _) | Fact::Reloaded(policy) => {
                let pools: Vec<_> = policy
                    .pools
                    .iter()
                    .map(|pool| format!("{} of {} x {}", pool.name, pool.nodes, pool.node))
                    .collect();
                format!("{FAULT}starts or reloads, with pools: {}", pools.join("; "))
            }
        }]
    }

    fn record(&self, record: &Record) -> Option<String> {
        Some(match record {
            Record::Job(job) => {
                let whole = if let Role::SubJob(whole) = job.role {
                    format!(" of {}", whole.short())
                } else {
                    String::new()
                };
                format!("stores job {}{whole}: {:?} {}", job.id.short(), job.state, job.note)
            }
            Record::Reservation(HostedReservation { id, proposal, stage, slot, .. }) => {
                let (from, each) = ((proposal.not_before - START).as_seconds(), proposal.shape.each);
                format!(
                    "stores reservation {}: {stage:?}, {each} on {:?} at {from} for {}",
                    id.short(),
                    slot.nodes,
                    proposal.duration
                )
            }
            Record::Entry(Entry { contract, slot, .. }) => {
                let parts = [
                    contract.permit.as_ref().map(|_| "permit".to_owned()),
                    slot.as_ref().map(|slot| format!("nodes {:?}", slot.nodes)),
                    contract.receipt.as_ref().map(|receipt| format!("receipt {:?}", receipt.outcome.ending)),
                    contract.received.as_ref().map(|_| "countersignature".to_owned()),
                ];
                let parts: String = parts.into_iter().flatten().map(|part| format!(", {part}")).collect();
                let (id, job, provider) =
                    (contract.id().short(), contract.proposal.job.short(), self.name(contract.provider()));
                format!("stores contract {id} for job {job} at {provider}: grant{parts}")
            }
            Record::Charter(charter) => {
                let caps = |group: &Group| {
                    group
                        .allowances
                        .iter()
                        .map(|allowance| format!(" [{}]", allowance.cap))
                        .collect::<String>()
                };
                let groups: Vec<_> = charter
                    .groups
                    .iter()
                    .map(|group| format!("{} {}{}", group.path, group.quota.cap(), caps(group)))
                    .collect();
                format!("{FAULT}stores version {} of {}", charter.version, groups.join("; "))
            }
            Record::Paper(Paper::Offer(offer)) => {
                let (id, by, series) = (offer.id().short(), self.name(offer.signer()), offer.series.short());
                format!(
                    "stores offer {id} of {by} to {}, version {} of {series}",
                    self.name(offer.partner),
                    offer.version
                )
            }
            Record::Paper(Paper::Decline(decline)) => {
                format!(
                    "stores paper {}, which closes offer {}: {}",
                    decline.id().short(),
                    decline.offer.short(),
                    decline.refusal
                )
            }
            Record::Paper(Paper::Termination(end)) => {
                format!(
                    "stores paper {}, by which {} ends {}",
                    end.id().short(),
                    self.name(end.signer()),
                    end.series.short()
                )
            }
            Record::Paper(Paper::Agreement(agreement)) => {
                let (offer, id) = (&agreement.offer, agreement.id().short());
                format!(
                    "stores agreement {id}: {} gives {}, takes {}",
                    self.name(offer.signer()),
                    offer.give.at_once,
                    offer.take.at_once
                )
            }
            _ => return None,
        })
    }
}

fn kind_of_booking(record: &Record) -> Option<&'static str> {
    match record {
        Record::Job(Job { state: JobState::Partial(_), .. }) => Some("split jobs that started only in part"),
        Record::Reservation(HostedReservation {
            stage: Stage::Over,
            opened: Some(_),
            proposal,
            depth,
            ..
        }) => Some(match depth {
            0 if proposal.amends().is_some() => "amended reservations",
            0 => "other reservations",
            _ if proposal.sublease().is_some() => "sublets to a site",
            _ => "sublets to a group",
        }),
        _ => None,
    }
}

/// Returns the kind under which a stored paper is counted. Each paper is counted only at the site that signs last.
fn kind_of_paper(record: &Record, site: SiteId) -> Option<&'static str> {
    let Record::Paper(paper) = record else { return None };
    let (kind, signer) = match paper {
        Paper::Offer(offer) => (if offer.round > 0 { "counter-offers" } else { "offers" }, offer.signer()),
        Paper::Agreement(one) if one.offer.invitation.is_some() => {
            ("invitations taken up", one.offer.partner)
        }
        Paper::Agreement(one) => ("offers and amendments signed", one.offer.partner),
        Paper::Decline(decline) => ("offers declined", decline.signer()),
        Paper::Termination(end) => ("agreements ended", end.signer()),
        Paper::Settlement(one) => ("statements signed", one.statement.partner),
    };
    (signer == site).then_some(kind)
}

fn message(message: &Message) -> String {
    match message {
        Message::Propose { proposal, .. } => {
            let (id, job, size) = (proposal.id().short(), proposal.job.short(), proposal.shape.total());
            format!("propose {id} for job {job}, {size} for {}", proposal.duration)
        }
        Message::Refuse { contract, refusal } => format!("refuse {}: {refusal}", contract.short()),
        Message::Want(want) | Message::WantWith(want, _) if want.received.is_some() => {
            format!("countersignature for {}", want.contract.short())
        }
        Message::Want(want) | Message::WantWith(want, _) => format!(
            "{:?} {}{}",
            want.wish,
            want.contract.short(),
            if want.permit.is_some() { " with permit" } else { "" }
        ),
        Message::Status(status) => match &status.progress {
            Progress::Ended(receipt) => {
                format!("receipt for {}: {:?}", status.proposal.id().short(), receipt.outcome.ending)
            }
            progress => format!("status of {}: {progress:?}", status.proposal.id().short()),
        },
        other => {
            format!("{other:?}").split(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_lowercase()
        }
    }
}

fn ids(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_hexdigit()).filter(|word| word.len() == 12)
}

/// The last lines about the violation's jobs and contracts, with the faults among them.
pub fn bearing_on(violation: &str, lines: Vec<String>) -> Vec<String> {
    let named = lines.iter().filter(|line| ids(violation).any(|id| line.contains(id)));
    let related: Vec<_> = named.flat_map(|line| ids(line)).collect();
    let bears = |line: &&String| {
        related.is_empty() || line.contains(FAULT) || related.iter().any(|id| line.contains(id))
    };
    let mut last: Vec<_> = lines.iter().rev().filter(bears).take(MOST_LINES).cloned().collect();
    last.reverse();
    last
}
