//! No quota or budget is exceeded, over all of a VO's home sites together.

use std::collections::BTreeMap;

use intertie_core::{JobState, Record};
use intertie_protocol::{Charter, Contract, Ending, Group, Hash, Measure, Signed, Span, Tally, Time, VoId};

use super::yielding::is_eviction;
use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Quotas {
    /// Every version of each VO's charter.
    charters: BTreeMap<(VoId, u64), Signed<Charter>>,
    /// The version of each charter that each site holds.
    known: BTreeMap<(usize, VoId), u64>,
    /// For each permit, its home site and the version of the charter that the site held when it signed.
    permits: BTreeMap<Hash, (usize, u64)>,
}

impl Quotas {
    /// What a permit counts for now. A job that its home has not heard from is over a margin after its end.
    fn counts(home: &Seen, contract: &Contract, period: &std::ops::Range<Time>, now: Time) -> Tally {
        let (proposal, outcome) =
            (&contract.proposal, contract.receipt.as_ref().map(|receipt| &receipt.outcome));
        let job = home.jobs.get(&proposal.job).filter(|job| job.state == JobState::Placed);
        let open = outcome.is_none()
            && job.is_some_and(|job| job.attempt.iter().any(|attempt| attempt.contract == contract.id()));
        // An amendment takes the place of the contract before it.
        let before = proposal.amends().and_then(|amendment| home.entries.get(&amendment.last));
        let is_next = before.is_some_and(|entry| entry.contract.receipt.is_none());
        let held =
            if open && !is_next && now <= proposal.end_by() + Span::minutes(1) && !proposal.is_prepaid() {
                Tally::holding(proposal.shape.total())
            } else {
                Tally::ZERO
            };
        let ran = outcome.filter(|outcome| outcome.ending != Ending::Lost).map(|outcome| {
            outcome.started.filter(|_| !is_eviction(outcome)).map_or(Span::ZERO, |at| outcome.ended - at)
        });
        let charged = ran.unwrap_or(proposal.added()).min(proposal.duration);
        let same_period = contract.permit.iter().any(|permit| period.contains(&permit.issued));
        held + Tally::spending(proposal.billed(), if same_period { charged } else { Span::ZERO })
    }

    fn check(&self, sites: &[Seen], now: Time, site: usize, new: &Contract) -> Finding {
        let (vo, issued) = (new.proposal.vo, new.permit.as_ref().map_or(now, |permit| permit.issued));
        let Some(charter) = self.known.get(&(site, vo)).map(|version| &self.charters[&(vo, *version)]) else {
            return Ok(());
        };
        for group in Group::lineage(&new.proposal.group)
            .filter_map(|path| charter.find(path))
            .map(|index| &charter.groups[index])
        {
            let (mut all, mut own, mut oldest) = (Tally::ZERO, Tally::ZERO, [charter.version; 6]);
            for (id, &(home, version)) in &self.permits {
                let contract = &sites[home].entries[id].contract;
                if contract.proposal.vo == vo
                    && Group::lineage(&contract.proposal.group).any(|path| path == group.path)
                {
                    let counts =
                        Self::counts(&sites[home], contract, &group.quota.period_around(issued), now);
                    (all, own) = (all + counts, if home == site { own + counts } else { own });
                    Measure::ALL
                        .into_iter()
                        .filter(|measure| counts[*measure] > 0)
                        .for_each(|measure| oldest[measure as usize] = version.min(oldest[measure as usize]));
                }
            }
            let (size, is_more) =
                (new.proposal.billed(), new.proposal.amends().is_none() && !new.proposal.is_prepaid());
            let asked = Tally::spending(size, new.proposal.added())
                + if is_more { Tally::holding(size) } else { Tally::ZERO };
            for measure in Measure::ALL.into_iter().filter(|measure| asked[*measure] > 0) {
                // Another site may have started its jobs under an earlier, higher quota, or a later one.
                let versions = self.charters.range((vo, oldest[measure as usize])..=(vo, u64::MAX));
                let cap_in = |charter: &Charter| {
                    charter
                        .find(&group.path)
                        .map_or(u64::MAX, |index| charter.groups[index].quota.cap()[measure])
                };
                let highest = versions.map(|(_, charter)| cap_in(charter)).max().unwrap_or(0);
                for (used, cap, whose) in [
                    (own[measure], cap_in(charter), "at its home"),
                    (all[measure], highest, "over all sites"),
                ] {
                    let (id, used_words, cap_words) =
                        (new.id().short(), measure.words(used), measure.words(cap));
                    require(used <= cap, || {
                        format!(
                            "the permit of contract {id} makes {used_words} of {} {whose}, where the quota is {cap_words}",
                            group.path
                        )
                    })?;
                }
            }
        }
        Ok(())
    }
}

impl Checker for Quotas {
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        let Fact::Wrote(records) = fact else { return Ok(()) };
        let mut versions: BTreeMap<VoId, Vec<u64>> = BTreeMap::new();
        for record in *records {
            if let Record::Charter(charter) = record {
                self.charters.entry((charter.vo(), charter.version)).or_insert(charter.clone());
                versions.entry(charter.vo()).or_default().push(charter.version);
            }
        }
        // Within one batch, a permit may have come before or after a charter.
        let permits = entries(fact)
            .map(|entry| &entry.contract)
            .filter(|contract| contract.permit.iter().any(|permit| permit.signer() == sites[site].id));
        let new: Vec<_> = permits.filter(|contract| !self.permits.contains_key(&contract.id())).collect();
        for contract in &new {
            self.permits.insert(
                contract.id(),
                (site, self.known.get(&(site, contract.proposal.vo)).copied().unwrap_or(0)),
            );
        }
        let unambiguous = new.into_iter().filter(|contract| !versions.contains_key(&contract.proposal.vo));
        let finding = { unambiguous }.try_for_each(|contract| self.check(sites, now, site, contract));
        self.known.extend(
            versions.into_iter().filter_map(|(vo, versions)| Some(((site, vo), versions.into_iter().max()?))),
        );
        finding
    }
}
