//! What the site's records say has happened, for the log, the counters and the event stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use intertie_api_types::states::JobStatus;
use intertie_core::{Job, Record, Role, Site, Stage, direction};
use intertie_protocol::{Contract, Hash, Paper, Span};

use super::Daemon;
use crate::export::contract_state;

pub(crate) enum Readers {
    All,
    /// And the admins.
    Owner(String),
    Admins,
}

pub(crate) struct News {
    pub(crate) kind: &'static str,
    pub(crate) id: Hash,
    /// Of a job or a contract.
    pub(crate) state: Option<&'static str>,
    pub(crate) readers: Readers,
    facts: Facts,
}

#[derive(Default)]
struct Facts {
    /// A job's contract, or a contract's job.
    related: Option<Hash>,
    user: Option<String>,
    /// Where a job runs, or the other site of a contract or a paper.
    site: Option<String>,
    /// Of a contract.
    direction: Option<&'static str>,
    /// How a contract has ended, what a paper is, or why a job has ended or a cluster is held back.
    note: Option<String>,
    /// Of a job that has just started.
    waited: Option<Span>,
}

/// A record is written for many reasons, so this knows the state that each live job and contract was last in.
pub(super) struct Reporter(BTreeMap<Hash, &'static str>);

fn state_of(record: &Record) -> Option<&'static str> {
    match record {
        Record::Job(job) if job.request.reserve().is_none() => {
            Some(JobStatus::of(job.state, job.is_running()).as_str())
        }
        Record::Entry(entry) if entry.is_written_off => Some("written-off"),
        Record::Entry(entry) => Some(contract_state(&entry.contract)),
        _ => None,
    }
}

fn of_job(site: &Site, job: &Job, earlier: Option<&str>) -> (&'static str, Readers, Facts) {
    let attempt = job.current_attempt();
    let started = attempt.and_then(|attempt| attempt.started);
    let facts = Facts {
        related: attempt.map(|attempt| attempt.contract),
        user: Some(job.request.user.clone()),
        site: attempt.map(|attempt| site.name_of(attempt.site)),
        note: Some(job.note.clone()).filter(|note| !note.is_empty()),
        waited: started
            .filter(|_| earlier == Some("waiting") || earlier.is_none() && job.place().is_some())
            .map(|started| started - job.submitted),
        ..Facts::default()
    };
    let kind = match job.array() {
        Some(_) => "array",
        None if job.request.reserve().is_some() => "reservation",
        None => "job",
    };
    (kind, Readers::Owner(job.request.user.clone()), facts)
}

fn of_contract(site: &Site, contract: &Contract) -> (&'static str, Readers, Facts) {
    let (proposal, me) = (&contract.proposal, site.id());
    let facts = Facts {
        related: Some(Hash(proposal.job.0)),
        user: Some(proposal.user.clone()),
        site: Some(site.name_of(contract.other(me))),
        direction: Some(direction(contract, me)),
        note: contract.receipt.as_ref().map(|receipt| receipt.outcome.ending.name().into()),
        ..Facts::default()
    };
    let readers =
        if proposal.path[0] == me { Readers::Owner(proposal.user.clone()) } else { Readers::Admins };
    ("contract", readers, facts)
}

fn words(paper: &Paper) -> String {
    match paper {
        Paper::Offer(offer) => format!("offer {} is made", offer.id().short()),
        Paper::Agreement(agreement) => format!("agreement {} is signed", agreement.id().short()),
        Paper::Decline(decline) => {
            format!("offer {} is closed: {:?}", decline.offer.short(), decline.refusal.reason)
        }
        Paper::Termination(end) => {
            format!("site {} ends an agreement: {:?}", end.signer().short(), end.reason)
        }
        Paper::Settlement(settlement) => format!("statement {} is signed", settlement.statement.id().short()),
    }
}

impl Reporter {
    pub(super) fn new(live: &[Record]) -> Self {
        Self(live.iter().filter_map(|record| Some((Hash(record.key().1), state_of(record)?))).collect())
    }

    pub(super) fn report(&mut self, site: &Site, record: &Record) -> Option<News> {
        let (mut id, state) = (Hash(record.key().1), state_of(record));
        let earlier = match state {
            Some(state) if record.is_live() => self.0.insert(id, state),
            Some(_) => self.0.remove(&id),
            // A cluster has the id of its first contract.
            None => None,
        };
        let (kind, readers, facts) = match record {
            _ if state.is_some() && state == earlier => return None,
            // It comes from an import or a partner's copy, and is no news.
            Record::Entry(_) if state == Some("settled") && earlier.is_none() => return None,
            Record::Job(job) if !matches!(job.role, Role::SubJob(_)) && job.bundle().is_none() => {
                of_job(site, job, earlier)
            }
            Record::Entry(entry) => of_contract(site, &entry.contract),
            Record::Paper(paper) => {
                let partner = paper.other(site.id());
                id = Hash(partner.0);
                let facts =
                    Facts { site: Some(site.name_of(partner)), note: Some(words(paper)), ..Facts::default() };
                ("partner", Readers::All, facts)
            }
            Record::Reservation(reservation) => {
                let note =
                    if let Stage::HeldBack(cause) = &reservation.stage { Some(cause.clone()) } else { None };
                ("cluster", Readers::Admins, Facts { note, ..Facts::default() })
            }
            Record::Charter(_) => ("vo", Readers::All, Facts::default()),
            Record::Listing(..) => ("member", Readers::All, Facts::default()),
            Record::Card(_) | Record::Drains(_) => {
                id = Hash(site.id().0);
                ("site", Readers::All, Facts::default())
            }
            _ => return None,
        };
        Some(News { kind, id, state, readers, facts })
    }
}

impl Daemon {
    /// Once the record is durable.
    pub(super) fn announce(&self, news: News) {
        let (Facts { related, user, site, direction, note, waited }, id) = (&news.facts, news.id);
        let (related, reason) = (related.map(tracing::field::display), note.as_deref());
        match (news.kind, news.state) {
            ("job", Some(state)) => {
                if state == "lost" {
                    tracing::warn!(job = %id, contract = related, user, site, state, reason, "a job is lost");
                } else {
                    tracing::info!(job = %id, contract = related, user, site, state, reason, "a job is {state}");
                }
                waited.iter().for_each(|wait| self.counts.waits.observe(wait.0 as f64 / 1e3));
                if !matches!(state, "waiting" | "running") {
                    self.counts.jobs_ended.with_label_values(&[state]).inc();
                }
            }
            ("contract", Some(state)) => {
                let (partner, ending) = (site, reason);
                tracing::info!(job = related, contract = %id, user, partner, direction, state, ending, "a contract is {state}");
                let settled = direction.iter().filter(|_| state == "settled");
                settled.for_each(|direction| {
                    self.counts.contracts_settled.with_label_values(&[direction]).inc()
                });
            }
            ("array", Some(state)) => tracing::info!(job = %id, user, state, reason, "an array is {state}"),
            ("partner", _) => tracing::info!(partner = site, "{}", reason.unwrap_or_default()),
            ("cluster", _) if reason.is_some() => {
                tracing::warn!(contract = %id, reason, "the nodes of cluster {} are held back", id.short())
            }
            _ => {}
        }
        self.news.send(Arc::new(news)).ok();
    }
}
