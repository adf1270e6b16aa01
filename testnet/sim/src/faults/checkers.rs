//! A checker for each promise. They judge from what sites write, say and run, with arithmetic of their own.

mod agreed;
mod balances;
mod batch;
mod chains;
mod charters;
mod deferral;
mod dependencies;
mod durable;
mod features;
mod footing;
mod home_bound;
mod home_first;
mod idle;
mod leaving;
mod ledgers;
mod members;
mod once;
mod overcommitment;
mod progress;
mod quotas;
mod reasons;
mod restores;
mod room;
mod scripts;
mod sublets;
mod tasks;
mod teardown;
mod together;
mod versions;
mod yielding;

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Entry, HostedReservation, Job, PartnerBalance, Record, Rejection, SiteConfig};
use intertie_protocol::{Agreement, Hash, JobId, Message, Offer, Paper, Signed, SiteId, Span, Time};

use crate::world::{Fact, Plan};

/// The promise, and how it was broken.
pub type Broken = (&'static str, String);
type Finding = Result<(), String>;

trait Checker {
    /// Checks one fact. A batch is already in `sites` when its `Wrote` is seen.
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding;

    /// Checks the final state, after the healing.
    fn conclude(&mut self, _sites: &[Seen]) -> Finding {
        Ok(())
    }
}

/// A site's config, and what it has made durable.
struct Seen {
    id: SiteId,
    name: String,
    skew: Span,
    policy: SiteConfig,
    agreements: BTreeMap<Hash, Agreement>,
    papers: BTreeMap<Hash, Paper>,
    /// The offers that the site's admin has made or accepted.
    by_admin: BTreeSet<Hash>,
    members: BTreeSet<SiteId>,
    accounts: BTreeMap<SiteId, PartnerBalance>,
    /// For each partner, the time before which contracts have left the store.
    archived: BTreeMap<SiteId, Time>,
    jobs: BTreeMap<JobId, Job>,
    entries: BTreeMap<Hash, Entry>,
    tenancies: BTreeMap<Hash, HostedReservation>,
}

impl Seen {
    fn has_ended(&self, offer: &Signed<Offer>) -> bool {
        let ends = |paper: &Paper| matches!(paper, Paper::Termination(end) if end.series == offer.series);
        self.papers.values().any(|paper| ends(paper) && paper.other(self.id) == offer.other(self.id))
    }

    fn store(&mut self, record: Record) {
        match record {
            Record::Paper(paper) => {
                if let Paper::Agreement(agreement) = &paper {
                    self.agreements.insert(agreement.id(), agreement.clone());
                }
                self.papers.insert(paper.id(), paper);
            }
            Record::Listing(site, Some(_)) => drop(self.members.insert(site)),
            Record::Listing(site, None) => drop(self.members.remove(&site)),
            Record::Account(account) => drop(self.accounts.insert(account.partner, account)),
            Record::Archived(archived) => drop(self.archived.insert(archived.partner, archived.before)),
            Record::Job(job) => drop(self.jobs.insert(job.id, job)),
            Record::Reservation(tenancy) => drop(self.tenancies.insert(tenancy.id, tenancy)),
            Record::Entry(entry) => drop(self.entries.insert(entry.contract.id(), entry)),
            _ => {}
        }
    }

    /// The nodes that a contract has from the site itself, from its launch or its set-up on.
    fn nodes_of<'a>(&'a self, entry: &'a Entry) -> Option<&'a [u32]> {
        let proposal = &entry.contract.proposal;
        let tenancy = self
            .tenancies
            .get(&proposal.tenancy())
            .filter(|one| one.proposal == *proposal && one.stage.has_begun());
        let slot = entry.slot.as_ref().or(tenancy.map(|one| &one.slot));
        slot.filter(|_| proposal.within().is_none() && entry.contract.receipt.is_none())
            .map(|slot| &slot.nodes[..])
    }

    /// Returns the entries that a batch has written, and the entries of the hosted reservations that it has written.
    fn touched<'a>(&'a self, fact: &Fact<'a>) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let records = if let Fact::Wrote(records) = fact { *records } else { &[] };
        records.iter().filter_map(|record| match record {
            Record::Entry(entry) => Some(entry),
            Record::Reservation(tenancy) => self.entries.get(&tenancy.proposal.id()),
            _ => None,
        })
    }

    /// Returns the open contracts that this site provides on its own nodes.
    fn hosted(&self) -> impl Iterator<Item = &Entry> {
        self.provided().filter(|entry| entry.contract.proposal.onward.is_empty())
    }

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
    /// The first promise that was broken. Later violations are not kept, since they may only follow from the first.
    pub(super) broken: Option<Broken>,
}

const NOTHING_STUCK: &str = "nothing is stuck";
const REASONS: &str = "every no has a reason";

impl Panel {
    /// A site that has lost its store has forgotten what it promised, so less is asked of a seed with restores.
    pub(super) fn new(plans: &[Plan], has_restores: bool) -> Self {
        let seen = |plan: &Plan| Seen {
            id: plan.id(),
            name: plan.name().to_string(),
            skew: plan.skew,
            policy: plan.policy.clone(),
            agreements: BTreeMap::new(),
            papers: BTreeMap::new(),
            by_admin: BTreeSet::new(),
            members: BTreeSet::new(),
            accounts: BTreeMap::new(),
            archived: BTreeMap::new(),
            jobs: BTreeMap::new(),
            entries: BTreeMap::new(),
            tenancies: BTreeMap::new(),
        };
        let after_restores: Vec<(_, Box<dyn Checker>)> =
            vec![("a restore reruns nothing, and catches up", Box::<restores::Restores>::default())];
        let always: Vec<(_, Box<dyn Checker>)> = vec![
            (REASONS, Box::new(reasons::Reasons)),
            ("new contracts need a sound footing", Box::<footing::Footing>::default()),
            ("no room on a disk is promised twice", Box::<room::Room>::default()),
            ("a job gets all that it asks for", Box::<features::Features>::default()),
            ("no task runs twice or vanishes", Box::<tasks::Tasks>::default()),
            ("a home-bound job stays at home", Box::<home_bound::HomeBound>::default()),
        ];
        let otherwise: Vec<(_, Box<dyn Checker>)> = vec![
            ("no agreement, no service", Box::new(agreed::Agreed)),
            ("no overcommitment", Box::<overcommitment::Overcommitment>::default()),
            ("nothing acknowledged is lost", Box::<durable::Durable>::default()),
            ("no job runs twice", Box::<once::Once>::default()),
            ("ledgers agree", Box::<ledgers::Ledgers>::default()),
            ("charters never fork", Box::<charters::Charters>::default()),
            ("quotas hold across sites", Box::<quotas::Quotas>::default()),
            (NOTHING_STUCK, Box::<progress::Progress>::default()),
            ("home users come first", Box::<home_first::HomeFirst>::default()),
            ("guests yield, and only those that may", Box::<yielding::Yielding>::default()),
            ("a site can leave on its own", Box::<leaving::Leaving>::default()),
            ("the batch system has the last word", Box::<batch::Batch>::default()),
            ("chains are whole", Box::<chains::Chains>::default()),
            ("negotiations end in one version", Box::new(versions::Versions)),
            ("balances sum to zero", Box::<balances::Balances>::default()),
            ("a federation is closed, and finds itself", Box::<members::Members>::default()),
            ("all parts or none", Box::<together::Together>::default()),
            ("parts never exceed the whole", Box::<sublets::Sublets>::default()),
            ("every set-up has its teardown", Box::<teardown::Teardown>::default()),
            ("a job waits for its release and its begin time", Box::<deferral::Deferral>::default()),
            ("a job waits for its dependency", Box::<dependencies::Dependencies>::default()),
            ("no job waits beside an idle partner", Box::<idle::Idle>::default()),
            ("no script is left in the batch system", Box::<scripts::Scripts>::default()),
        ];
        let checkers =
            always.into_iter().chain(if has_restores { after_restores } else { otherwise }).collect();
        Self { sites: plans.iter().map(seen).collect(), checkers, broken: None }
    }

    pub(super) fn see(&mut self, now: Time, site: usize, fact: &Fact) {
        let seen = &mut self.sites[site];
        match fact {
            Fact::Started(policy, _) | Fact::Reloaded(policy) => seen.policy = SiteConfig::clone(policy),
            Fact::Wrote(records) => records.iter().cloned().for_each(|record| seen.store(record)),
            Fact::Restored(disk) => {
                (seen.papers, seen.accounts, seen.jobs, seen.entries, seen.tenancies) = Default::default();
                disk.records().into_iter().for_each(|record| seen.store(record));
            }
            _ => {}
        }
        self.judge(|checker, sites| {
            checker.see(sites, now, site, fact).map_err(|what| format!("at {}, {what}", sites[site].name))
        });
    }

    pub(super) fn see_admin_sign(&mut self, site: usize, offer: Hash) {
        self.sites[site].by_admin.insert(offer);
    }

    pub(super) fn see_rejection(&mut self, site: usize, rejection: &Rejection) {
        let finding = reasons::of_rejection(rejection)
            .err()
            .map(|what| (REASONS, format!("at {}, {what}", self.sites[site].name)));
        self.broken = self.broken.take().or(finding);
    }

    pub(super) fn see_endless_talk(&mut self, site: usize, last: &Message) {
        let about = match last {
            Message::Want(want) | Message::WantWith(want, _) => {
                format!(" on contract {}", want.contract.short())
            }
            Message::Status(status) => format!(" on contract {}", status.proposal.id().short()),
            _ => String::new(),
        };
        let what = format!("at {}, messages{about} never end", self.sites[site].name);
        self.broken.get_or_insert((NOTHING_STUCK, what));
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
