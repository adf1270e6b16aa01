//! Nothing acknowledged is lost: all that a site has told a user or a peer is on its disk after every crash.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Output, Record};
use intertie_protocol::{Hash, Message, Paper, Progress, Signed, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::{Answer, Fact};

#[derive(Default)]
pub(super) struct Durable {
    /// For each site, the ids of the jobs and documents that it has told of, each with the words and the id for a report.
    told: BTreeMap<usize, BTreeMap<Hash, (&'static str, Hash)>>,
}

fn ids(record: &Record) -> Vec<Hash> {
    match record {
        // The second id stands for the job's cancel. A job that is over counts as having it, since it needs no cancel.
        Record::Job(job) if job.cancelled || !job.is_live() => vec![Hash(job.id.0), Hash::of(&job.id.0)],
        Record::Job(job) => vec![Hash(job.id.0)],
        Record::Paper(paper @ Paper::Agreement(agreement)) => vec![agreement.id(), paper.id()],
        Record::Paper(paper) => vec![paper.id()],
        Record::Entry(entry) => {
            let contract = &entry.contract;
            let (permit, receipt) =
                (contract.permit.as_ref().map(Signed::id), contract.receipt.as_ref().map(Signed::id));
            [Some(contract.grant.id()), permit, receipt, contract.received.as_ref().map(Signed::id)]
                .into_iter()
                .flatten()
                .collect()
        }
        _ => vec![],
    }
}

impl Checker for Durable {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let told = self.told.entry(site).or_default();
        match fact {
            Fact::Told(Answer::Cancelled(job)) => {
                told.insert(Hash::of(&job.0), ("the cancel of job", Hash(job.0)));
            }
            Fact::Told(Answer::Submitted(job)) => drop(told.insert(Hash(job.0), ("job", Hash(job.0)))),
            Fact::Spoke(Output::Joined { result: Ok(agreement), .. }) => {
                told.insert(*agreement, ("agreement", *agreement));
            }
            Fact::Spoke(Output::Send(_, Message::Standing { agreements, .. })) => {
                told.extend(
                    agreements.iter().map(|agreement| (agreement.id(), ("agreement", agreement.id()))),
                );
            }
            Fact::Spoke(Output::Send(_, Message::Paper(paper))) => {
                told.insert(paper.id(), ("paper", paper.id()));
            }
            Fact::Spoke(Output::Send(_, Message::Status(status))) => {
                told.insert(status.grant.id(), ("the grant of contract", status.proposal.id()));
                if let Progress::Ended(receipt) = &status.progress {
                    told.insert(receipt.id(), ("the receipt of contract", receipt.contract));
                }
            }
            // A contract that lapsed unheard of, in a time that has been archived since, is countersigned and not stored.
            Fact::Spoke(Output::Send(to, Message::Want(want) | Message::WantWith(want, _)))
                if want.permit.is_some() || !sites[site].archived.contains_key(to) =>
            {
                told.extend(
                    want.permit.iter().map(|permit| (permit.id(), ("the permit of contract", want.contract))),
                );
                told.extend(
                    want.received
                        .iter()
                        .map(|received| (received.id(), ("the countersignature of contract", want.contract))),
                );
            }
            Fact::Started(_, disk) => {
                let stored: BTreeSet<_> =
                    disk.records().iter().chain(&disk.archived()).flat_map(ids).collect();
                for (id, (what, about)) in told {
                    require(stored.contains(id), || {
                        format!("{what} {} was told of, and is gone after a crash", about.short())
                    })?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
