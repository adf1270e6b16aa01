//! A batch system before a site's machine: its own users crowd it, its controller fails, and jobs wait in its queue.

use intertie_core::{Event, Launch, Question, Survey};
use intertie_policy::{Load, Taken};
use intertie_protocol::{Ending, Grade, Hash, Outcome, Pool, Proposal, Refusal, RuleName, Span, Time};

use super::machine::{Chore, Claim};
use super::{Fact, Happening, Observer, World};

const SURVEY_EVERY: Span = Span::minutes(1);

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    /// The batch system's own users hold every node.
    Crowd,
    Outage,
}

#[derive(Default)]
pub(super) struct Cluster {
    /// How many troubles of each kind the batch system has now.
    troubles: [u32; 2],
    /// The job that the batch system has placed by itself. Such a job takes all nodes, so it never collides with a booking.
    placed: Option<Hash>,
    is_surveyed_again: bool,
}

/// The earliest start that the batch system has been given, by the site's clock.
pub(super) fn due(launch: &Launch) -> Option<Time> {
    launch.proposal.appointment.as_ref().map(|_| launch.proposal.not_before)
}

/// Whether the batch system refuses a job of this duration, both when it is asked and when it is given the job.
fn is_ruled_out(duration: Span) -> bool {
    (duration.0 / 1000).is_multiple_of(23)
}

/// Returns the batch system's refusal of a job in its queue, if any. Its limits go by the job's id, so asking
/// beforehand cannot reveal them.
fn refusal_of(launch: &Launch) -> Option<Refusal> {
    let Proposal { job, attempt, duration, appointment, .. } = &*launch.proposal;
    let is_script = launch.own.as_ref().is_some_and(|job| job.request.slurm_id().is_some());
    match job.0[31] % 16 {
        _ if appointment.is_some() || is_script => None,
        digit if digit == 0 || is_ruled_out(*duration) => {
            Some(Refusal::never(RuleName::BatchRefused, "it exceeds a limit"))
        }
        1 if *attempt < 3 => Some(Refusal::later(RuleName::BatchLater, "its nodes are powering up", None)),
        _ => None,
    }
}

impl Cluster {
    fn has(&self, trouble: Trouble) -> bool {
        self.troubles[trouble as usize] > 0
    }
}

impl<O: Observer> World<O> {
    pub fn trouble(&mut self, site: usize, trouble: Trouble, begins: bool) {
        let count = &mut self.nodes[site].machine.cluster.troubles[trouble as usize];
        *count = if begins { *count + 1 } else { *count - 1 };
        self.review_queue(site);
    }

    /// Starts what can start, and ends what is too late.
    pub(super) fn review_queue(&mut self, site: usize) {
        let (clock, machine) = (self.clock(site), &mut self.nodes[site].machine);
        machine.cluster.placed.take_if(|job| !matches!(machine.claims.get(job), Some(Claim::Running(_))));
        let queued = machine.claims.values().filter_map(|claim| {
            if let Claim::Queued(launch) = claim { Some(Launch::clone(launch)) } else { None }
        });
        for launch in queued.collect::<Vec<_>>() {
            let (contract, machine) = (launch.proposal.id(), &mut self.nodes[site].machine);
            if let Some(refusal) = refusal_of(&launch).filter(|_| !machine.cluster.has(Trouble::Outage)) {
                machine.claims.insert(contract, Claim::Over(Outcome::refused(&refusal, clock)));
                self.report(site, contract);
                continue;
            }
            let is_idle = !machine.claims.values().any(|claim| matches!(claim, Claim::Running(_)));
            let is_full = machine.cluster.has(Trouble::Crowd) || machine.cluster.placed.is_some();
            let has_room = if launch.slot.nodes.is_empty() {
                is_idle && !is_full
            } else {
                !is_full || launch.proposal.grade == Grade::Firm
            };
            let is_due = due(&launch) <= Some(clock);
            let is_too_late = clock > launch.start_by();
            if is_too_late || is_due && has_room && !machine.cluster.has(Trouble::Outage) {
                if launch.slot.nodes.is_empty() && !is_too_late {
                    machine.cluster.placed.get_or_insert(contract);
                }
                self.begin(site, launch);
            }
        }
        self.soon(site, Happening::Chore(Chore::Survey { is_regular: false }));
    }

    pub(super) fn withdraw(&mut self, site: usize, contract: Hash) {
        let withdrawn = Outcome::bare(Ending::NotStarted, self.clock(site), "cancelled before it started");
        let claims = &mut self.nodes[site].machine.claims;
        if matches!(claims.get(&contract), None | Some(Claim::Queued(_))) {
            claims.insert(contract, Claim::Over(withdrawn));
            self.report(site, contract);
        }
    }

    pub(super) fn judge(&mut self, site: usize, question: Question) {
        let knows = !self.nodes[site].machine.cluster.has(Trouble::Outage);
        let refusal = Refusal::never(RuleName::BatchRefused, "it exceeds a limit");
        let refusal = (knows && is_ruled_out(question.duration)).then_some(refusal);
        self.event(site, Event::Judged(question, refusal));
    }

    pub(super) fn reserve(&mut self, site: usize, contract: Hash) {
        let cluster = &self.nodes[site].machine.cluster;
        let is_refused = cluster.has(Trouble::Crowd) || cluster.has(Trouble::Outage);
        if !is_refused {
            self.observer.see(self.now, site, Fact::Reserved(contract));
        }
        self.event(
            site,
            Event::Reserved(contract, if is_refused { Err("the nodes are busy".into()) } else { Ok(()) }),
        );
    }

    pub(super) fn survey(&mut self, site: usize, is_regular: bool) {
        let (clock, node) = (self.clock(site), &mut self.nodes[site]);
        let Some(daemon) = node.daemon.as_ref().filter(|_| node.plan.queue.is_some()) else { return };
        let cluster = &mut node.machine.cluster;
        let is_full = cluster.has(Trouble::Crowd) || cluster.placed.is_some();
        let whole = |pool: &Pool| {
            let (name, amount) = (pool.name.clone(), pool.node);
            (0..pool.nodes).map(move |node| Taken {
                pool: name.clone(),
                node,
                amount,
                from: None,
                until: None,
            })
        };
        let load = Load {
            taken: daemon.site.config().pools.iter().filter(|_| is_full).flat_map(whole).collect(),
            ..Load::default()
        };
        let survey = Survey {
            load,
            outage: cluster.has(Trouble::Outage).then(|| "no answer".into()),
            ..Survey::default()
        };
        cluster.is_surveyed_again &= !is_regular;
        if is_full && !std::mem::replace(&mut cluster.is_surveyed_again, true) {
            self.schedule(
                site,
                self.now + SURVEY_EVERY,
                Happening::Chore(Chore::Survey { is_regular: true }),
            );
        }
        self.observer.see(self.now, site, Fact::Surveyed(&survey, clock));
        self.event(site, Event::Surveyed(survey));
    }
}
