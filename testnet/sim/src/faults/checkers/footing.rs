//! No new contract with a replaced key, on a disk that is nearly full, or between clocks that are too far apart.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Output, Record};
use intertie_protocol::{Certificate, Hash, Signed, SiteId, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Footing {
    low: BTreeSet<usize>,
    granted: BTreeSet<Hash>,
    /// The certificates that each site has stored of another.
    known: BTreeMap<(usize, SiteId), BTreeMap<u32, Signed<Certificate>>>,
}

impl Checker for Footing {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let own = &sites[site];
        match fact {
            Fact::DiskLow(true) => drop(self.low.insert(site)),
            Fact::DiskLow(false) => drop(self.low.remove(&site)),
            Fact::Restored(_) => self.known.retain(|(knower, _), _| *knower != site),
            Fact::Spoke(Output::RolledBack(..)) => {
                return Err("a whole store is taken for rolled back".into());
            }
            Fact::Wrote(records) => {
                let certificates = records.iter().flat_map(|record| match record {
                    Record::Peer(peer) => &peer.certificates[..],
                    Record::Certificate(certificate) => std::slice::from_ref(certificate),
                    _ => &[],
                });
                for one in certificates {
                    self.known.entry((site, one.signer())).or_default().insert(one.serial, one.clone());
                }
            }
            Fact::Stepped(daemon, _) => {
                let known = self.known.iter().filter(|((knower, _), _)| *knower == site);
                for old in known.flat_map(|(_, all)| all.values().rev().skip(1)) {
                    require(daemon.may_link(old).is_err(), || format!("{} may use an old key", old.name))?;
                }
                let guests =
                    daemon.live_entries().filter(|entry| !entry.is_doubted).map(|entry| &entry.contract);
                let guests = guests.filter(|one| one.provider() == own.id && one.consumer() != own.id);
                for new in guests.filter(|one| !one.proposal.is_prepaid() && self.granted.insert(one.id())) {
                    let id = new.id().short();
                    require(!self.low.contains(&site), || {
                        format!("contract {id} is granted on a full disk")
                    })?;
                    let apart = sites
                        .iter()
                        .find(|one| one.id == new.consumer())
                        .map(|one| one.skew.0.abs_diff(own.skew.0));
                    // The site's reading of the other clock may be off by the link's latency.
                    require(apart <= Some(61_000), || {
                        format!("contract {id} is granted in spite of the clocks")
                    })?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
