//! Comparing the contracts between this site and a partner with the partner's copy of them.

use std::collections::BTreeMap;
use std::io;

use intertie_protocol::{Fingerprint, Hash, Opening, SiteId, Time};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::Daemon;
use super::transfer::STALL;
use crate::net::{Stream, read_value, write_value};
use crate::site::{Archive, Site};

/// That are named. All are counted.
const MOST_NAMED: usize = 100;
/// A partner may hold so many more than this site before it is taken for broken.
const MOST_UNKNOWN: u64 = 1_000_000;

#[derive(Default)]
pub(crate) struct Comparison {
    pub(crate) same: u64,
    /// One site has a document that is still on its way to the other.
    pub(crate) in_flight: u64,
    pub(crate) differing: u64,
    pub(crate) named: Vec<(Hash, &'static str)>,
}

impl Comparison {
    fn count(&mut self, own: Option<Fingerprint>, theirs: Option<Fingerprint>) {
        // Both sites have stored a contract before its permit or its countersignature is signed.
        let is_known_to_both = |print: &Fingerprint| print.documents[1].or(print.documents[3]).is_some();
        let clash = |(own, theirs): (Option<Hash>, Option<Hash>)| {
            own.zip(theirs).is_some_and(|pair| pair.0 != pair.1)
        };
        let (print, problem) = match (own, theirs) {
            _ if own == theirs => return self.same += 1,
            (Some(own), Some(theirs)) if own.documents.into_iter().zip(theirs.documents).any(clash) => {
                (own, "differs")
            }
            (Some(own), None) if is_known_to_both(&own) => (own, "missing-there"),
            (None, Some(theirs)) if is_known_to_both(&theirs) => (theirs, "missing-here"),
            _ => return self.in_flight += 1,
        };
        self.differing += 1;
        self.named.extend((self.named.len() < MOST_NAMED).then_some((print.contract, problem)));
    }
}

impl Daemon {
    /// Each with the time of its grant.
    async fn fingerprints(&self, partner: SiteId, since: Time) -> io::Result<Vec<(Time, Fingerprint)>> {
        let shared = move |store: &crate::store::Store| {
            let all = store.contracts_after(Some((since, Hash([0; 32]))));
            let shared = all.filter(|one| [one.consumer(), one.provider()].contains(&partner));
            shared.map(|contract| (contract.grant.issued, Fingerprint::of(&contract))).collect()
        };
        Ok(self.scan(shared).await?)
    }

    pub(super) async fn list_ledger(&self, site: SiteId, since: Time, mut stream: Stream) -> io::Result<()> {
        let look = move |own: &mut Site| (own.is_partner(site), own.archived(site).before.max(since));
        let (is_partner, since) = self.engine.call(look).await;
        let prints = if is_partner { self.fingerprints(site, since).await? } else { vec![] };
        timeout(STALL, write_value(&mut stream, &since)).await??;
        for print in prints.into_iter().map(|(_, print)| Some(print)).chain([None]) {
            timeout(STALL, write_value(&mut stream, &print)).await??;
        }
        timeout(STALL, stream.shutdown()).await?
    }

    /// A contract is called missing only if the one site had it before the other was looked at.
    pub(crate) async fn compare(&self, partner: SiteId) -> io::Result<Comparison> {
        let since = self.engine.call(move |own| own.archived(partner).before).await;
        let own = self.fingerprints(partner, since).await?;
        let most = own.len() as u64 + MOST_UNKNOWN;
        let mut stream = BufReader::new(self.net.open(partner, false).await?);
        write_value(&mut stream, &Opening::Ledger { since }).await?;
        let since: Time = timeout(STALL * 10, read_value(&mut stream)).await??;
        let kept = own.into_iter().filter(|(granted, _)| *granted >= since);
        let mut own: BTreeMap<_, _> = kept.map(|(_, print)| (print.contract, print)).collect();
        let mut comparison = Comparison::default();
        while let Some(theirs) = timeout(STALL * 10, read_value::<Option<Fingerprint>>(&mut stream)).await?? {
            let latest = || Some(Fingerprint::of(&self.store.entry(theirs.contract)?.contract));
            comparison.count(
                own.remove(&theirs.contract).filter(|own| *own == theirs).or_else(latest),
                Some(theirs),
            );
            if comparison.same + comparison.in_flight + comparison.differing > most {
                return Err(io::Error::other("it lists a million more contracts than this site holds"));
            }
        }
        own.into_values().for_each(|print| comparison.count(Some(print), None));
        Ok(comparison)
    }
}
