//! Questions about contracts, their files, and what they have come to.

use std::collections::BTreeMap;

use intertie_protocol::{
    Blob, Certificate, Contract, Evidence, Hash, JobId, Offer, Paper, Part, Progress, Proposal, Settlement,
    Signed, SiteId, Sublease, Time,
};

use crate::ids::ContractId;
use crate::records::{Archived, Entry, PartnerBalance, Subleased, WriteOff};
use crate::state::State;

/// Which way a contract goes, as one of its sites sees it.
pub fn direction(contract: &Contract, me: SiteId) -> &'static str {
    match (contract.consumer() == me, contract.provider() == me) {
        (true, true) => "home",
        (true, false) => "borrowed",
        (false, _) => "lent",
    }
}

/// Where a file that a partner may fetch is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The file is the archive with this hash among the home jobs' inputs.
    Inputs(Hash),
    /// The file is the standard input that the user's command has streamed to this job.
    Stdin(JobId),
    /// The backend has the file, since the job was launched at this site.
    Backend,
    /// This site only passes the job on, and the file must be fetched from this partner under this contract.
    Onward(SiteId, Hash),
}

/// Where a tree that a partner may fetch is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TreeSource {
    /// It is among the trees of this user of the site's.
    User(String),
    /// It must be fetched from this partner under this contract.
    Onward(SiteId, Hash),
}

impl State {
    pub fn entry(&self, id: ContractId) -> Option<Entry> {
        self.base.look_up(id)
    }

    /// The contracts that are not settled.
    pub fn live_entries(&self) -> impl Iterator<Item = &Entry> {
        self.base.contracts.live()
    }

    /// For a contract without a receipt, returns since when its job runs or its reservation is open, and when it is planned
    /// to start. Of another site's nodes, this site knows only what it has been told.
    pub fn start_of(&self, entry: &Entry) -> (Option<Time>, Option<Time>) {
        let (contract, proposal) = (&entry.contract, &entry.contract.proposal);
        let appointed = proposal.appointment.as_ref().map(|_| proposal.not_before);
        if proposal.host() == self.id() {
            let (started, planned, _) = self.whereabouts(entry);
            return (started, appointed.or(planned));
        }
        // A site that passes a job on hears of it under the next contract of the chain.
        let onward = contract.onward.first().filter(|_| contract.provider() == self.id());
        match self.consumer.progress(onward.map_or(contract.id(), |leg| leg.proposal.id())) {
            Some(Progress::Running(since) | Progress::Noticed(since, _)) => (Some(since), appointed),
            Some(Progress::Queued(planned)) => (None, appointed.or(Some(planned))),
            // After a restart, only the job's own record has its start until the provider is heard again.
            _ => (
                self.jobs.get(proposal.job).and_then(|job| job.attempt_under(contract.id())?.started),
                appointed,
            ),
        }
    }

    /// A contract with all that is needed to check it offline.
    pub fn evidence(&self, id: ContractId) -> Option<Evidence> {
        self.base.evidence(id)
    }

    /// Returns where a file is kept that a partner asks for, or `None` if the partner may not have it. A provider may fetch
    /// the inputs of a job that was proposed to it, and a consumer may fetch what its job wrote.
    pub fn file_for(&self, site: SiteId, id: ContractId, part: Part) -> Option<Source> {
        let entry = self.base.contracts.get(id).filter(|entry| entry.is_live());
        if !matches!(part, Part::Inputs | Part::Stdin) {
            let Entry { contract, slot, .. } = entry.filter(|entry| entry.contract.consumer() == site)?;
            let onward =
                contract.onward.first().map(|leg| Source::Onward(leg.proposal.provider, leg.proposal.id()));
            return onward.or(slot.as_ref().map(|_| Source::Backend));
        }
        let (proposal, upstream) = self.proposed_to(site, id)?;
        match proposal.path[..] {
            [.., earlier, _] => Some(Source::Onward(earlier, upstream?)),
            _ if part == Part::Stdin => {
                let job = self.jobs.get(proposal.job).filter(|_| self.consumer.is_attempt(id))?;
                Some(Source::Stdin(job.part_of().unwrap_or(job.id)))
            }
            _ => Some(Source::Inputs(proposal.work?.inputs?.hash)),
        }
    }

    /// The same for a tree. A provider may fetch only those that the proposal names.
    pub fn tree_for(&self, site: SiteId, id: ContractId, tree: Hash) -> Option<(Blob, TreeSource)> {
        let (proposal, upstream) = self.proposed_to(site, id)?;
        let tree = proposal.all_trees().find(|named| named.hash == tree)?;
        match proposal.path[..] {
            [.., earlier, _] => Some((tree, TreeSource::Onward(earlier, upstream?))),
            _ => Some((tree, TreeSource::User(proposal.user.clone()))),
        }
    }

    /// An open proposal of this site's to that site, with the contract under which it has come here, if it is passed on.
    fn proposed_to(&self, site: SiteId, id: ContractId) -> Option<(&Signed<Proposal>, Option<ContractId>)> {
        let entry = self.base.contracts.get(id).filter(|entry| entry.is_live());
        let proposal = entry.map(|entry| &entry.contract.proposal).or(self.consumer.proposed(id));
        let proposal =
            proposal.filter(|proposal| proposal.provider == site && proposal.signer() == self.id())?;
        Some((
            proposal,
            entry.and_then(|entry| entry.upstream).or(self.transit.upstream_of(id).map(Signed::id)),
        ))
    }

    /// What this site and the partner have lent each other.
    pub fn account(&self, partner: SiteId) -> PartnerBalance {
        self.base.accounts.with(partner)
    }

    /// What the partner owes this site for settled contracts, in millionths of a credit.
    pub fn balance(&self, partner: SiteId) -> i128 {
        self.base.accounts.owed_by(&self.base.agreements, partner)
    }

    /// What the partner has paid this site, less what this site has paid the partner.
    pub fn paid_by(&self, partner: SiteId) -> i128 {
        self.base.accounts.paid_by(&self.base.agreements, partner)
    }

    /// The most that the consumer's unsettled contracts could cost.
    pub fn exposure(&self, consumer: SiteId) -> i128 {
        self.base.accounts.exposure(consumer)
    }

    pub fn write_off_of(&self, partner: SiteId) -> Option<&WriteOff> {
        self.base.accounts.write_off_of(partner)
    }

    /// The subleases that this site has signed for a reservation, each with whether it is taken up.
    pub fn subleases_of(&self, reservation: JobId) -> impl Iterator<Item = (&Subleased, bool)> {
        let contracts = &self.base.contracts;
        let own = contracts.subleases().filter(move |one| one.reservation == reservation);
        own.map(|one| (one, contracts.sublets_under(&one.sublease).next().is_some()))
    }

    /// Whether this site has signed the sublease, for a part of that reservation.
    pub fn is_sublease_of(&self, reservation: JobId, sublease: &Signed<Sublease>) -> bool {
        let parts = self.jobs.get(reservation).into_iter().flat_map(|job| job.parts());
        let mut entries = parts.filter_map(|part| self.base.contracts.get(part.contract));
        entries.any(|entry| entry.contract.last().tenancy() == sublease.within)
            && self.base.peers.keys().verify(sublease, self.id()).is_ok()
    }

    pub fn settlements(&self, partner: SiteId) -> &[Settlement] {
        self.base.agreements.settlements(partner)
    }

    /// Every paper, and the certificates that are needed to check them.
    pub fn all_papers(&self) -> (Vec<Signed<Certificate>>, Vec<Paper>) {
        self.base.agreements.all_papers(&self.base.peers)
    }

    /// Signs the digest of a ledger file.
    pub fn seal(&self, issued: Time, content: Hash) -> Signed<intertie_protocol::Seal> {
        self.base.cx.sign(intertie_protocol::Seal { issued, content })
    }

    pub fn archived(&self, partner: SiteId) -> Archived {
        self.base.accounts.archived(partner)
    }

    pub fn all_archived(&self) -> impl Iterator<Item = &Archived> {
        self.base.accounts.all_archived()
    }

    pub fn is_archived(&self, contract: &Contract) -> bool {
        self.base.accounts.is_archived(contract)
    }

    /// Returns, for each site, the time up to which the contracts with that site could be archived. It is no later than
    /// `before`, and no later than the first contract that is not settled.
    ///
    /// The driver must also stop at the first contract on which the partner's ledger differs, since a site can no longer
    /// send its countersignature for a contract that has left its store. So a partner that is away is left out,
    /// unless it has been written off.
    pub fn archivable(&self, before: Time) -> BTreeMap<SiteId, Time> {
        let (base, me, now) = (&self.base, self.id(), self.base.cx.now);
        // A contract that is yet to be granted must not be dated before the archive's end, even if the partner's clock is
        // behind or its grant is still on its way.
        let line = |site| {
            let unmeasured = if site == me { 0 } else { -(Offer::DEFAULT_SKEW.0 as i64) };
            let offset = base.peers.contact(site).and_then(|contact| contact.offset).unwrap_or(unmeasured);
            (site, before.min(Time(now.0.saturating_add_signed(offset.min(0)))))
        };
        let partners = base
            .peers
            .known()
            .filter(|site| base.check_reachable(*site).is_ok() || self.write_off_of(*site).is_some());
        let mut reach: BTreeMap<_, _> = partners.chain([me]).map(line).collect();
        let written_off =
            reach.keys().filter_map(|site| self.write_off_of(*site)?.contracts.as_ref()).flatten();
        let granted = |entry: &Entry| (entry.contract.other(me), entry.contract.grant.issued);
        let written_off: Vec<_> =
            written_off.filter_map(|id| self.entry(*id).as_ref().map(granted)).collect();
        let granted = self.live_entries().map(granted).chain(written_off);
        let asked = self
            .consumer
            .unanswered()
            .map(|sent| (sent.provider, sent.not_before.min(now - base.skew_of(sent))));
        for (partner, since) in granted.chain(asked) {
            reach.entry(partner).and_modify(|until| *until = since.min(*until));
        }
        reach
    }
}
