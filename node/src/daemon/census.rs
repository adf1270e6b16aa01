//! Gathers what a VO's jobs have used. Each home site counts its own contracts, and the VO's keeper collects the counts.

mod count;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::time::Duration;

use intertie_core::Site;
use intertie_host::clock::now;
use intertie_net::{Purpose, Stream, read_larger_value, write_value};
use intertie_protocol::{Census, Contract, Feature, Opening, SiteId, Time, VoId};
use intertie_store::Store;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use self::count::Count;
use super::Daemon;
use super::past::each_archived;
use super::transfer::STALL;

/// How long a home site may take to count. The keeper gets three times as long, since it may wait for others twice.
const COUNTED_WITHIN: Duration = Duration::from_secs(20);

/// The most other homes that are taken from one home's answer. A charter names 512 at most, and a site remembers 4,096 more.
const MOST_OTHERS: usize = 4608;

impl Daemon {
    /// Counts this site's own jobs, whether they run, have ended or have been archived.
    async fn own_census(&self, vo: VoId, during: Range<Time>) -> Census {
        let (me, folder) = (self.net.id(), self.folder.archive());
        let _no_archiving = self.archiving.read().await;
        let is_own = move |contract: &Contract| contract.proposal.vo == vo && contract.proposal.path == [me];
        let known = move |site: &Site| {
            let open = site
                .live_entries()
                .filter(|entry| is_own(&entry.contract) && entry.contract.receipt.is_none());
            let started: BTreeMap<_, _> =
                open.filter_map(|entry| Some((entry.contract.id(), site.start_of(entry).0?))).collect();
            (started, site.all_archived().copied().collect::<Vec<_>>())
        };
        let (started, archived) = self.engine.query(known).await;
        let count = move |store: &Store| {
            let mut count = Count::new(store, during.clone());
            let mut see = |contract: &Contract| {
                let run = match &contract.receipt {
                    Some(receipt) => receipt.outcome.started.map(|started| started..receipt.outcome.ended),
                    None => started.get(&contract.id()).map(|started| *started..now()),
                };
                if let Some(run) = run.filter(|_| is_own(contract)) {
                    count.add(contract, run);
                }
            };
            store.contracts_after(None).for_each(|contract| see(&contract));
            let has_archives = each_archived((&folder, store, &archived), during.start, see).is_ok();
            let is_whole = has_archives && count.is_exact;
            (count.into_rows(me), is_whole)
        };
        let (rows, is_whole) = self.scan(count).await.unwrap_or_default();
        Census { rows, missing: Vec::from_iter((!is_whole).then_some(me)), others: vec![] }
    }

    /// Returns another site's answer, if it gives one within `patience`.
    async fn census_of(&self, other: SiteId, opening: Opening, patience: Duration) -> Option<Census> {
        let can_answer =
            move |site: &Site| site.is_connected(other) && site.has_feature(other, Feature::Governance);
        let ask = async {
            let mut stream = self.net.open(other, Purpose::Follow).await?;
            write_value(&mut stream, &opening).await?;
            read_larger_value(&mut stream, Census::LARGEST).await
        };
        if self.engine.query(can_answer).await { timeout(patience, ask).await.ok()?.ok() } else { None }
    }

    /// Asks each of these homes for its own figures, and adds the answers to `all`.
    async fn ask_homes(&self, homes: &BTreeSet<SiteId>, opening: &Opening, all: &mut Census) {
        let asked = homes.iter().map(|home| self.census_of(*home, opening.clone(), COUNTED_WITHIN));
        for (home, told) in homes.iter().zip(futures::future::join_all(asked).await) {
            all.missing.extend(told.as_ref().is_none_or(|told| told.missing.contains(home)).then_some(home));
            let Census { rows, others, .. } = told.unwrap_or_default();
            all.rows.extend(rows.into_iter().filter(|row| row.home == *home));
            all.others.extend(others.into_iter().take(MOST_OTHERS));
        }
    }

    /// Gathers the figures of `homes` as the VO's keeper, and then those of the former homes that only they know of. `counted`
    /// are the sites that count for themselves.
    async fn collect_census(&self, homes: BTreeSet<SiteId>, counted: &[SiteId], opening: &Opening) -> Census {
        let (mut all, mut known) = (Census::default(), homes.clone());
        known.extend(counted);
        let mut new_among =
            |others: Vec<SiteId>| others.into_iter().filter(|home| known.insert(*home)).collect();
        self.ask_homes(&homes, opening, &mut all).await;
        let further: BTreeSet<_> = new_among(std::mem::take(&mut all.others));
        self.ask_homes(&further, opening, &mut all).await;
        all.missing.extend(new_among(std::mem::take(&mut all.others)));
        Census { others: known.into_iter().collect(), ..all }
    }

    /// Counts the jobs of all the VO's present and former homes, but for those of the site that has asked this one to.
    pub(crate) async fn census(&self, vo: VoId, during: Range<Time>, asker: Option<SiteId>) -> Census {
        let (me, since) = (self.net.id(), during.start);
        let known = move |site: &Site| Some((site.charter(vo)?.keeper, site.homes_since(vo, since)));
        let (keeper, mut homes) = self.engine.query(known).await.unwrap_or((me, BTreeSet::new()));
        let (counted, opening) = ([me, asker.unwrap_or(me)], Opening::Census { vo, during: during.clone() });
        homes.retain(|home| !counted.contains(home));
        let elsewhere = async {
            if keeper == me {
                return self.collect_census(homes, &counted, &opening).await;
            } else if asker.is_some() {
                return Census { others: homes.into_iter().collect(), ..Census::default() };
            }
            let told = self.census_of(keeper, opening.clone(), COUNTED_WITHIN * 3).await;
            let mut told = told.unwrap_or_default();
            told.rows.retain(|row| row.home != me);
            // A home that the keeper has neither asked nor named is missing too.
            let heard_of: BTreeSet<_> = told.others.drain(..).chain(told.missing.iter().copied()).collect();
            told.missing.extend(homes.difference(&heard_of));
            told
        };
        let (own, mut all) = tokio::join!(self.own_census(vo, during), elsewhere);
        all.rows.extend(own.rows);
        all.missing.extend(own.missing);
        all
    }

    /// A present or former home answers the VO's keeper, and the keeper answers the vouching sites.
    pub(super) async fn serve_census(
        &self,
        asker: SiteId,
        vo: VoId,
        during: Range<Time>,
        mut stream: Stream,
    ) -> io::Result<()> {
        let may_ask = move |site: &Site| {
            site.charter(vo).is_some_and(|charter| {
                charter.keeper == asker || charter.keeper == site.id() && charter.vouchers.contains(&asker)
            })
        };
        if !self.engine.query(may_ask).await {
            return Ok(());
        }
        let census = self.census(vo, during, Some(asker)).await;
        timeout(STALL, async { write_value(&mut stream, &census).await.and(stream.shutdown().await) }).await?
    }
}
