//! Comparing the contracts between this site and a partner with the partner's copy of them.

use std::collections::BTreeMap;
use std::io;

use intertie_core::StoreReader;
use intertie_net::{Purpose, Stream, read_value, write_value};
use intertie_protocol::{Fingerprint, Hash, Opening, SiteId, Time, Totals};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::Daemon;
use super::transfer::STALL;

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
    /// In their sums, over the time that either site has archived.
    pub(crate) archives_differ: bool,
    /// The two ledgers are the same for all contracts that were granted before this. `None` if they are for all.
    pub(crate) alike_until: Option<Time>,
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

#[derive(Default)]
struct Prints {
    archived: Totals,
    /// Each with the time of its grant, oldest first.
    stored: Vec<(Time, Totals, Fingerprint)>,
}

impl Prints {
    /// The sum of those granted before then, and the others.
    fn split(mut self, at: Time) -> (Totals, Vec<(Time, Fingerprint)>) {
        let later = self.stored.split_off(self.stored.partition_point(|(granted, ..)| *granted < at));
        let sum = self.stored.into_iter().fold(self.archived, |sum, (_, totals, _)| sum.plus(totals));
        (sum, later.into_iter().map(|(granted, _, print)| (granted, print)).collect())
    }
}

impl Daemon {
    /// The time before which the site has archived its contracts with the partner, and all of them.
    async fn fingerprints(&self, partner: SiteId) -> io::Result<(Time, Prints)> {
        let _no_archiving = self.archiving.read().await;
        let archived = self.engine.query(move |own| own.archived(partner)).await;
        let shared = move |store: &intertie_store::Store| {
            let all = store.contracts_after(Some((archived.before, Hash([0; 32]))));
            let shared = all.filter(|one| [one.consumer(), one.provider()].contains(&partner));
            shared.map(|one| (one.grant.issued, Totals::of(&one), Fingerprint::of(&one))).collect()
        };
        let stored = self.scan(shared).await?;
        Ok((archived.before, Prints { archived: archived.lent.plus(archived.borrowed), stored }))
    }

    pub(super) async fn list_ledger(&self, site: SiteId, since: Time, mut stream: Stream) -> io::Result<()> {
        let is_partner = self.engine.query(move |own| own.is_partner(site)).await;
        let (line, prints) = if is_partner { self.fingerprints(site).await? } else { Default::default() };
        let (earlier, later) = prints.split(since.max(line));
        timeout(STALL, write_value(&mut stream, &(since.max(line), earlier))).await??;
        for print in later.into_iter().map(|(_, print)| Some(print)).chain([None]) {
            timeout(STALL, write_value(&mut stream, &print)).await??;
        }
        timeout(STALL, stream.shutdown()).await?
    }

    /// A contract is called missing only if the one site had it before the other was looked at.
    pub(crate) async fn compare(&self, partner: SiteId) -> io::Result<Comparison> {
        let (since, own) = self.fingerprints(partner).await?;
        let most = own.stored.len() as u64 + MOST_UNKNOWN;
        let mut stream = BufReader::new(self.net.open(partner, Purpose::Other).await?);
        write_value(&mut stream, &Opening::Ledger { since }).await?;
        let (since, theirs): (Time, Totals) = timeout(STALL * 10, read_value(&mut stream)).await??;
        let (earlier, later) = own.split(since);
        let mut own: BTreeMap<_, _> = later.iter().map(|(_, print)| (print.contract, *print)).collect();
        let mut comparison = Comparison { archives_differ: earlier != theirs, ..Comparison::default() };
        comparison.alike_until = comparison.archives_differ.then_some(Time(0));
        // Both sites list their contracts in the order of their grants.
        let (mut in_order, mut last_alike) = (later.into_iter(), Time(0));
        while let Some(theirs) = timeout(STALL * 10, read_value::<Option<Fingerprint>>(&mut stream)).await?? {
            if comparison.alike_until.is_none() {
                match in_order.next().filter(|(_, own)| own.contract == theirs.contract) {
                    Some((granted, own)) if own == theirs => last_alike = granted,
                    found => comparison.alike_until = Some(found.map_or(last_alike, |(granted, _)| granted)),
                }
            }
            let latest = || Some(Fingerprint::of(&self.store.entry(theirs.contract)?.contract));
            comparison.count(
                own.remove(&theirs.contract).filter(|own| *own == theirs).or_else(latest),
                Some(theirs),
            );
            if comparison.same + comparison.in_flight + comparison.differing > most {
                return Err(io::Error::other("it lists a million more contracts than this site holds"));
            }
        }
        comparison.alike_until = comparison.alike_until.or(in_order.next().map(|(granted, _)| granted));
        own.into_values().for_each(|print| comparison.count(Some(print), None));
        Ok(comparison)
    }
}
