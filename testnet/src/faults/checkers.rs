//! A checker for each promise. They judge from what sites write, say and run, with arithmetic of their own.

mod agreed;
mod durable;
mod home_first;
mod ledgers;
mod once;
mod overcommitment;
mod progress;
mod quotas;
mod reasons;

use std::collections::BTreeMap;

use intertie::site::{Entry, Job, Policy, Record, Rejection};
use intertie_protocol::{Agreement, Hash, JobId, SiteId, Span, Time};

use crate::sim::{Fact, Plan};

/// The promise, and how it was broken.
pub(super) type Broken = (&'static str, String);
type Finding = Result<(), String>;

trait Checker {
    /// A batch is already in `sites` when its `Wrote` is seen.
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding;

    /// After the healing.
    fn conclude(&mut self, _sites: &[Seen]) -> Finding {
        Ok(())
    }
}

/// A site's config, and what it has made durable.
struct Seen {
    id: SiteId,
    name: String,
    skew: Span,
    policy: Policy,
    agreements: BTreeMap<Hash, Agreement>,
    jobs: BTreeMap<JobId, Job>,
    entries: BTreeMap<Hash, Entry>,
}

impl Seen {
    /// Contracts that this site provides and that have not ended.
    fn provided(&self) -> impl Iterator<Item = &Entry> {
        self.entries
            .values()
            .filter(|entry| entry.contract.provider() == self.id && entry.contract.receipt.is_none())
    }
}

fn entries<'a>(fact: &Fact<'a>) -> impl Iterator<Item = &'a Entry> + use<'a> {
    let records = if let Fact::Wrote(records) = fact { *records } else { &[] };
    records.iter().filter_map(|record| if let Record::Entry(entry) = record { Some(entry) } else { None })
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Finding {
    if holds { Ok(()) } else { Err(otherwise()) }
}

pub(super) struct Panel {
    sites: Vec<Seen>,
    checkers: Vec<(&'static str, Box<dyn Checker>)>,
    /// The first, since the rest may only follow from it.
    pub(super) broken: Option<Broken>,
}

const NOTHING_STUCK: &str = "nothing is stuck";
const REASONS: &str = "every no has a reason";

impl Panel {
    pub(super) fn new(plans: &[Plan]) -> Self {
        let seen = |plan: &Plan| Seen {
            id: plan.id(),
            name: plan.name().to_string(),
            skew: plan.skew,
            policy: plan.policy.clone(),
            agreements: BTreeMap::new(),
            jobs: BTreeMap::new(),
            entries: BTreeMap::new(),
        };
        let checkers: Vec<(_, Box<dyn Checker>)> = vec![
            ("no agreement, no service", Box::new(agreed::Agreed)),
            ("no overcommitment", Box::<overcommitment::Overcommitment>::default()),
            ("nothing acknowledged is lost", Box::<durable::Durable>::default()),
            ("no job runs twice", Box::<once::Once>::default()),
            ("ledgers agree", Box::<ledgers::Ledgers>::default()),
            ("quotas hold across sites", Box::<quotas::Quotas>::default()),
            (NOTHING_STUCK, Box::<progress::Progress>::default()),
            (REASONS, Box::new(reasons::Reasons)),
            ("home users come first", Box::<home_first::HomeFirst>::default()),
        ];
        Self { sites: plans.iter().map(seen).collect(), checkers, broken: None }
    }

    pub(super) fn see(&mut self, now: Time, site: usize, fact: &Fact) {
        let seen = &mut self.sites[site];
        match fact {
            Fact::Started(policy, _) | Fact::Reloaded(policy) => seen.policy = Policy::clone(policy),
            Fact::Wrote(records) => {
                for record in records.iter().cloned() {
                    match record {
                        Record::Agreement(agreement) => {
                            drop(seen.agreements.insert(agreement.id(), agreement))
                        }
                        Record::Job(job) => drop(seen.jobs.insert(job.id, job)),
                        Record::Entry(entry) => drop(seen.entries.insert(entry.contract.id(), entry)),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        self.judge(|checker, sites| {
            checker.see(sites, now, site, fact).map_err(|what| format!("at {}, {what}", sites[site].name))
        });
    }

    pub(super) fn see_rejection(&mut self, site: usize, rejection: &Rejection) {
        let finding = reasons::of_rejection(rejection)
            .err()
            .map(|what| (REASONS, format!("at {}, {what}", self.sites[site].name)));
        self.broken = self.broken.take().or(finding);
    }

    /// `busy` is a site that still holds a booking, a deadline, a transfer or a job's folder.
    pub(super) fn conclude(&mut self, busy: Option<usize>) {
        self.judge(|checker, sites| checker.conclude(sites));
        let left =
            busy.map(|site| (NOTHING_STUCK, format!("{} has left something behind", self.sites[site].name)));
        self.broken = self.broken.take().or(left);
    }

    fn judge(&mut self, mut ask: impl FnMut(&mut dyn Checker, &[Seen]) -> Finding) {
        if self.broken.is_none() {
            let mut checkers = self.checkers.iter_mut();
            self.broken = checkers
                .find_map(|(promise, checker)| Some((*promise, ask(checker.as_mut(), &self.sites).err()?)));
        }
    }
}
