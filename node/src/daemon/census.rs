//! Gathers what a VO's jobs have used. Each home site counts its own contracts, and the VO's keeper collects the counts.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use intertie_core::{Site, StoreReader};
use intertie_host::clock::now;
use intertie_net::{Purpose, Stream, read_larger_value, write_value};
use intertie_protocol::{Census, Consumption, Contract, Feature, Opening, SiteId, Tally, Time, Totals, VoId};
use intertie_store::Store;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::Daemon;
use super::past::Past;
use super::transfer::STALL;

/// How long a home site may take to count. The keeper gets twice as long, since it waits for the others.
const COUNTED_WITHIN: Duration = Duration::from_secs(20);

/// The jobs, CPU-milliseconds and GPU-milliseconds of each group, user and host.
type Sums = BTreeMap<(String, String, SiteId), [u64; 3]>;

/// Adds the part of a contract's run that lies within `during`.
fn add(sums: &mut Sums, contract: &Contract, run: Range<Time>, during: &Range<Time>) {
    let proposal = &contract.proposal;
    let end = run.end.min(run.start + proposal.duration);
    if run.start < during.end && end >= during.start {
        let spent = Tally::spending(proposal.billed(), end.min(during.end) - run.start.max(during.start));
        let [.., cpu_ms, gpu_ms] = spent.0;
        let jobs = u64::from(!proposal.is_reservation() && proposal.amends().is_none());
        let sum = sums.entry((proposal.group.clone(), proposal.user.clone(), proposal.host())).or_default();
        *sum = [sum[0] + jobs, sum[1].saturating_add(cpu_ms), sum[2].saturating_add(gpu_ms)];
    }
}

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
            let (mut sums, mut found) = (Sums::new(), 0);
            let mut see = |contract: &Contract| {
                let run = match &contract.receipt {
                    Some(receipt) => receipt.outcome.started.map(|started| started..receipt.outcome.ended),
                    None => started.get(&contract.id()).map(|started| *started..now()),
                };
                run.filter(|_| is_own(contract))
                    .into_iter()
                    .for_each(|run| add(&mut sums, contract, run, &during));
            };
            store.contracts_after(None).for_each(|contract| see(&contract));
            let read = Past::open(&folder).and_then(|past| {
                past.read((0, 0), usize::MAX, |contract| {
                    found += Totals::of(&contract).contracts;
                    if store.entry(contract.id()).is_none() {
                        see(&contract);
                    }
                })
            });
            let wanted: u64 = archived.iter().map(|one| one.lent.contracts + one.borrowed.contracts).sum();
            (sums, read.is_ok() && (found >= wanted || archived.iter().all(|one| one.before <= during.start)))
        };
        let (sums, is_whole) = self.scan(count).await.unwrap_or_default();
        let row = |((group, user, host), [jobs, cpu_ms, gpu_ms]): (_, [u64; 3])| Consumption {
            group,
            user,
            home: me,
            host,
            jobs,
            cpu_ms,
            gpu_ms,
        };
        Census {
            rows: sums.into_iter().map(row).collect(),
            missing: Vec::from_iter((!is_whole).then_some(me)),
        }
    }

    async fn census_of(&self, site: SiteId, opening: Opening, patience: Duration) -> io::Result<Census> {
        let ask = async {
            let mut stream = self.net.open(site, Purpose::Follow).await?;
            write_value(&mut stream, &opening).await?;
            read_larger_value(&mut stream, Census::LARGEST).await
        };
        timeout(patience, ask).await?
    }

    /// Counts the jobs of all the VO's home sites, but for those of the site that has asked this one to.
    pub(crate) async fn census(&self, vo: VoId, during: Range<Time>, asker: Option<SiteId>) -> Census {
        let plan = move |site: &Site| {
            let charter = site.charter(vo)?;
            let others = charter.holders.iter().map(|holder| holder.site);
            let others: Vec<_> =
                others.filter(|other| *other != site.id() && Some(*other) != asker).collect();
            let asked: Vec<_> = match (charter.keeper == site.id(), asker) {
                (true, _) => others.iter().map(|other| (*other, vec![*other])).collect(),
                (false, None) => vec![(charter.keeper, others)],
                (false, Some(_)) => vec![],
            };
            let can_answer = |other| site.is_connected(other) && site.has_feature(other, Feature::Governance);
            Some(
                asked
                    .into_iter()
                    .map(|(other, homes)| (other, can_answer(other), homes, other == charter.keeper))
                    .collect::<Vec<_>>(),
            )
        };
        let ask = async |(site, can_answer, homes, is_keeper): (SiteId, bool, Vec<SiteId>, bool)| {
            let (opening, patience) =
                (Opening::Census { vo, during: during.clone() }, COUNTED_WITHIN * (1 + u32::from(is_keeper)));
            let told = if can_answer { self.census_of(site, opening, patience).await.ok() } else { None };
            let Some(mut told) = told else { return Census { rows: vec![], missing: homes } };
            told.rows.retain(|row| homes.contains(&row.home));
            Census { missing: homes.into_iter().filter(|home| told.missing.contains(home)).collect(), ..told }
        };
        let others =
            futures::future::join_all(self.engine.query(plan).await.unwrap_or_default().into_iter().map(ask));
        let (mut all, others) = tokio::join!(self.own_census(vo, during.clone()), others);
        for Census { rows, missing } in others {
            all.rows.extend(rows);
            all.missing.extend(missing);
        }
        all
    }

    /// A home site answers the VO's keeper, and the keeper answers the vouching sites.
    pub(super) async fn serve_census(
        &self,
        asker: SiteId,
        vo: VoId,
        during: Range<Time>,
        mut stream: Stream,
    ) -> io::Result<()> {
        let may_ask = move |site: &Site| {
            site.charter(vo).is_some_and(|charter| {
                charter.keeper == asker && charter.holders.iter().any(|holder| holder.site == site.id())
                    || charter.keeper == site.id() && charter.vouchers.contains(&asker)
            })
        };
        if !self.engine.query(may_ask).await {
            return Ok(());
        }
        let census = self.census(vo, during, Some(asker)).await;
        timeout(STALL, async { write_value(&mut stream, &census).await.and(stream.shutdown().await) }).await?
    }
}
