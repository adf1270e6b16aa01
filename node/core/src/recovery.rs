//! A site whose store may lack what it has done: noticing that, and catching up from its partners.
//!
//! All that was live in such a store is *doubted*. A doubted job gets no new attempt, and a doubted contract starts
//! nothing. It is also *frozen*, and nothing is said or signed about it, until its other sites have been heard.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{
    Contract, Document, Evidence, Hash, Message, Place, Recollection, Refusal, Signed, SiteId, Span, Time,
    codec,
};

use super::interface::authorise;
use super::timers::Timer;
use super::{Dropped, Entry, JobState, Output, Record, Site, Stage};

pub(super) const RESTORED: &str = "its site was restored from an older state";
const ASK_AGAIN: Span = Span::seconds(5);
/// Entries that are looked at for one answer.
const STRETCH: usize = 512;

/// Stored from a site's first restore or revocation on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    /// Whether the live records have yet to be doubted, which the next start does.
    pub is_due: bool,
    pub since: Time,
    /// The partners whose ledgers have been taken in since.
    pub heard: BTreeSet<SiteId>,
    /// The highest revoked key that has been looked into.
    pub revoked: u32,
    /// Where to call while no partner is known.
    pub addresses: Vec<String>,
}

#[derive(Default)]
pub(super) struct Recovering {
    pub(super) state: Option<Recovery>,
    /// The question that each partner has yet to answer.
    asked: BTreeMap<SiteId, (u64, Option<Place>)>,
}

fn doubt(record: &mut Record, now: Time) -> bool {
    match record {
        Record::Entry(entry) => entry.is_doubted = true,
        Record::Job(job) => {
            job.is_doubted = true;
            // It may have run here, or have been cancelled, and no partner would know.
            if job.state == JobState::Waiting {
                (job.state, job.note) = (JobState::Lost(now), format!("{RESTORED}; it may have run"));
                if let Some(id) = job.request.slurm_id() {
                    job.note +=
                        &format!(". If Slurm still has it on hold, `scontrol release {id}` starts it");
                }
            }
        }
        // It may have been amended or cancelled, and its nodes given to another.
        Record::Tenancy(tenancy) => {
            tenancy.next = None;
            tenancy.stage = match (&tenancy.stage, &tenancy.cluster) {
                (Stage::HeldBack(_), _) => return false,
                (_, Some(cluster)) if tenancy.slot.start <= now => Stage::TearingDown(now + cluster.teardown),
                _ => Stage::Over,
            }
        }
        // It may have been used since, by a site that is not known.
        Record::Invitation(issued) if issued.used_by.is_none() => {
            issued.used_by = Some(super::invitations::NOBODY)
        }
        _ => return false,
    }
    true
}

impl Site {
    /// Before anything else is made of the records.
    pub(super) fn begin_recovery(&mut self, records: &mut Vec<Record>, current: &BTreeSet<Hash>) {
        let stored =
            records.iter().find_map(|one| if let Record::Recovery(all) = one { Some(all) } else { None });
        let (known, revoked) = (stored.cloned().unwrap_or_default(), self.revoked());
        self.recovery.state = stored.cloned();
        if known.is_due {
            let is_current = |record: &Record| match record {
                Record::Entry(entry) => current.contains(&entry.contract.id()),
                Record::Job(job) => {
                    job.current_attempt().is_some_and(|last| current.contains(&last.contract))
                }
                _ => false,
            };
            for record in records.iter_mut().filter(|record| !is_current(record)) {
                self.effects.records.extend(doubt(record, self.now).then(|| record.clone()));
            }
            records.retain(Record::is_live);
        }
        if known.is_due || revoked > known.revoked {
            let addresses = known.addresses;
            self.store_recovery(Recovery { since: self.now, revoked, addresses, ..Recovery::default() });
        }
    }

    fn store_recovery(&mut self, recovery: Recovery) {
        self.effects.records.push(Record::Recovery(recovery.clone()));
        self.recovery.state = Some(recovery);
    }

    pub fn recovery(&self) -> Option<&Recovery> {
        self.recovery.state.as_ref()
    }

    pub(super) fn is_unheard(&self, site: SiteId) -> bool {
        site != self.me && self.recovery().is_some_and(|recovery| !recovery.heard.contains(&site))
    }

    /// The sites with an agreement in force that this one has yet to catch up with.
    pub fn unheard(&self) -> impl Iterator<Item = SiteId> {
        let is_bound = |site: &SiteId| self.peers.active_with(*site, self.now).next().is_some();
        self.card.partners.iter().copied().filter(|site| self.is_unheard(*site)).filter(is_bound)
    }

    pub(super) fn check_heard(&self, site: SiteId) -> Result<(), Refusal> {
        let reason = || format!("{} is catching up with {}", self.name_of(self.me), self.name_of(site));
        if self.is_unheard(site) { Err(Refusal::later("site.recovering", reason(), None)) } else { Ok(()) }
    }

    /// At a site in between, both of a job's contracts wait for both neighbours.
    pub(super) fn is_frozen(&self, entry: &Entry) -> bool {
        let is_unheard = |route: Vec<SiteId>| {
            route
                .windows(2)
                .filter(|pair| pair.contains(&self.me))
                .flatten()
                .any(|site| self.is_unheard(*site))
        };
        entry.is_doubted && entry.is_live() && is_unheard(entry.contract.proposal.route())
    }

    /// Whether a word on this contract must wait. Its sender will repeat it.
    pub(super) fn is_too_soon(&self, from: SiteId, contract: Hash) -> bool {
        self.recovery().is_some()
            && self.entry(contract).map_or(self.is_unheard(from), |entry| self.is_frozen(&entry))
    }

    pub(super) fn recall(&mut self, site: SiteId) {
        if self.is_unheard(site) && self.is_partner(site) && self.peers.is_connected(site) {
            let (id, after) = *self.recovery.asked.entry(site).or_insert_with(|| (self.rng.u64(..), None));
            self.send(site, Message::Recall { id, after });
            self.timers.set(Timer::Recall(site), self.now + ASK_AGAIN);
        }
    }

    pub(super) fn on_recall(&mut self, from: SiteId, id: u64, after: Option<Place>) -> Result<(), Dropped> {
        let stretch = self.archive.contracts(after, STRETCH);
        let mut answer = Recollection { id, after, contracts: vec![], last: after };
        let (mut bytes, mut is_all) = (1024, stretch.len() < STRETCH);
        for contract in stretch {
            let is_shared = [contract.consumer(), contract.provider()].contains(&from);
            if let Some(evidence) = is_shared.then(|| self.evidence(contract.id())).flatten() {
                bytes += codec::encode(&evidence).len();
                let count = answer.contracts.len();
                if count == Recollection::MOST_CONTRACTS || count > 0 && bytes > codec::LARGEST {
                    is_all = false;
                    break;
                }
                answer.contracts.push(evidence);
            }
            answer.last = Some(contract.place());
        }
        self.send(
            from,
            Message::Recollection(Recollection { last: answer.last.filter(|_| !is_all), ..answer }),
        );
        Ok(())
    }

    pub(super) fn on_recollection(&mut self, from: SiteId, answer: Recollection) -> Result<(), Dropped> {
        if self.recovery.asked.get(&from) != Some(&(answer.id, answer.after)) {
            return Ok(());
        }
        if answer.contracts.len() > Recollection::MOST_CONTRACTS {
            return Err(Dropped::Oversized("too many contracts"));
        }
        let is_shared = |evidence: &Evidence| self.is_between(&evidence.contract, from);
        authorise(answer.contracts.iter().all(is_shared), "a contract between other sites")?;
        self.take_all_back(answer.contracts)?;
        self.recovery.asked.insert(from, (answer.id, answer.last));
        if let (None, Some(mut recovery)) = (answer.last, self.recovery.state.clone()) {
            self.recovery.asked.remove(&from);
            recovery.heard.insert(from);
            self.store_recovery(recovery);
            self.thaw(from);
            self.advertise_afresh(from);
            self.queue.worth_offering = true;
        }
        self.recall(from);
        Ok(())
    }

    /// Of contracts between this site and others, those that it lacks or doubts. Returns how many.
    fn take_all_back(&mut self, mut news: Vec<Evidence>) -> Result<u64, Dropped> {
        news.retain(|Evidence { contract, .. }| match self.entry(contract.id()) {
            Some(own) => own.is_live() && own.is_doubted,
            None => !self.is_archived(contract),
        });
        for evidence in &news {
            evidence.verify()?;
            self.peers.keys_with(&evidence.contract.proposal.route(), &evidence.certificates)?;
        }
        let count = news.len() as u64;
        for evidence in news {
            self.take_back(evidence.contract.other(self.me), evidence);
        }
        Ok(count)
    }

    /// From an archive, which a partner no longer recalls. Only what is settled, and between this site and another.
    pub fn import(&mut self, mut contracts: Vec<Evidence>) -> Result<u64, Dropped> {
        contracts.retain(|Evidence { contract, .. }| {
            contract.received.is_some()
                && (contract.consumer() == self.me) != (contract.provider() == self.me)
        });
        self.take_all_back(contracts)
    }

    fn is_between(&self, contract: &Contract, site: SiteId) -> bool {
        [(self.me, site), (site, self.me)].contains(&(contract.consumer(), contract.provider()))
    }

    /// The last contract that was settled, and the newest that has a permit and is not.
    pub(super) fn send_latest(&mut self, site: SiteId) {
        let live = self.live_entries().map(|entry| &entry.contract);
        let open = live.filter(|one| one.permit.is_some() && self.is_between(one, site));
        let settled = self.account(site).last.and_then(|id| self.entry(id)).map(|entry| entry.contract);
        let latest: Vec<_> = settled.into_iter().chain(open.max_by_key(|one| one.place()).cloned()).collect();
        if !latest.is_empty() {
            self.send(site, Message::Latest(latest));
        }
    }

    /// A site says nothing that it has not stored, so one that is shown its own signature and lacks it has lost it.
    pub(super) fn on_latest(&mut self, from: SiteId, latest: &[Contract]) -> Result<(), Dropped> {
        if latest.len() > 2 {
            return Err(Dropped::Oversized("too many contracts"));
        }
        let known = self.recovery().cloned().unwrap_or_default();
        let shows_loss = |theirs: &&Contract| {
            let own = self.entry(theirs.id()).map(|entry| entry.contract);
            let own = own.as_ref();
            self.is_between(theirs, from)
                && theirs.proposal.permit_by > known.since
                && !self.is_archived(theirs)
                && self.peers.keys.verify(&theirs.proposal, theirs.consumer()).is_ok()
                && theirs.verify_grant(&self.peers.keys).is_ok()
                && (self.lacks(Some(&theirs.grant), own.map(|own| &own.grant))
                    || self.lacks(
                        theirs
                            .permit
                            .as_ref()
                            .filter(|one| theirs.verify_permit(one, &self.peers.keys).is_ok()),
                        own.and_then(|own| own.permit.as_ref()),
                    )
                    || self.lacks(
                        theirs.receipt.as_ref().filter(|one| one.contract == theirs.id()),
                        own.and_then(|own| own.receipt.as_ref()),
                    ))
        };
        if let Some(proof) = latest.iter().filter(|_| !self.is_unheard(from)).find(shows_loss) {
            self.store_recovery(Recovery { is_due: true, ..known.clone() });
            self.emit(Output::RolledBack(from, proof.id()));
        }
        Ok(())
    }

    fn lacks<T: Document>(&self, theirs: Option<&Signed<T>>, own: Option<&Signed<T>>) -> bool {
        let is_own = |one: &Signed<T>| {
            one.key_serial() > self.revoked() && self.peers.keys.verify(one, self.me).is_ok()
        };
        own.is_none() && theirs.is_some_and(is_own)
    }
}
