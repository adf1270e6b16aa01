//! Metrics for Prometheus. Most are read from the site at each scrape, and `docs/guides/monitoring.md` lists them.

use std::sync::atomic::Ordering;

use intertie_core::{JobState, PeerState, Site};
use intertie_host::clock::now;
use intertie_protocol::{Measure, Pool, SiteId, Time};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use super::naming::vo_label;
use super::openapi::{Exposition, Raw};
use super::{Failure, State, health};

/// With its labels' values.
type Sample = (Vec<String>, f64);

#[derive(Default)]
struct Scrape(Registry);

impl Scrape {
    /// A name that ends in `_total` is a counter's.
    fn family(&self, name: &str, help: &str, labels: &[&str], samples: impl IntoIterator<Item = Sample>) {
        let (options, samples) = (Opts::new(name, help), samples.into_iter());
        let registered = if name.ends_with("_total") {
            CounterVec::new(options, labels).and_then(|family| {
                samples.for_each(|(values, value)| family.with_label_values(&values).inc_by(value));
                self.0.register(Box::new(family))
            })
        } else {
            GaugeVec::new(options, labels).and_then(|family| {
                samples.for_each(|(values, value)| family.with_label_values(&values).set(value));
                self.0.register(Box::new(family))
            })
        };
        registered.expect("each name is sound, and is used once");
    }

    fn one(&self, name: &str, help: &str, value: f64) {
        self.family(name, help, &[], [(vec![], value)]);
    }

    fn site(&self, site: &Site) {
        let yes = |yes: bool| f64::from(u8::from(yes));
        let about = vec![site.name_of(site.id()), env!("CARGO_PKG_VERSION").into()];
        self.family("intertie_site_info", "Always 1.", &["name", "version"], [(about, 1.0)]);
        let (waiting, running) = site.count_jobs();
        let jobs = [("waiting", waiting), ("running", running)];
        let jobs = jobs.map(|(state, count)| (vec![state.into()], count as f64));
        self.family("intertie_jobs", "Home jobs, wherever they run.", &["state"], jobs);
        let queued = site.live_jobs().filter(|job| job.state == JobState::Waiting);
        let longest = queued.map(|job| now() - job.submitted).max().unwrap_or_default();
        let (drains, offers) = (
            site.drains().iter().filter(|drain| !drain.lies_ahead(intertie_host::clock::now())).count(),
            site.inbox().count(),
        );
        let plain = [
            ("ready", "Whether it can take and start jobs.", yes(health::is_ready(site))),
            ("disk_low", "Whether the disk is too full for new work.", yes(site.check_disk().is_err())),
            ("backend_up", "Whether the batch system answers.", yes(site.survey().outage.is_none())),
            (
                "clock_jumped",
                "Whether the system's clock has jumped.",
                yes(intertie_host::clock::jump().is_some()),
            ),
            ("guests", "Guests that run here.", site.running_guests() as f64),
            ("longest_wait_seconds", "How long the oldest waiting job has waited.", longest.0 as f64 / 1e3),
            ("members", "Other members of the federation.", site.members().len() as f64),
            ("offers_waiting", "Offers that wait for an admin.", offers as f64),
            ("drains", "Drains in force.", drains as f64),
            ("clusters_held_back", "Clusters whose teardown has failed.", site.clusters_held_back() as f64),
        ];
        plain.into_iter().for_each(|(name, help, value)| self.one(&format!("intertie_{name}"), help, value));
    }

    fn pools(&self, site: &Site) {
        let [cpus, memory, gpus]: [fn(intertie_protocol::Amount) -> u64; 3] =
            [|amount| amount.cpus, |amount| amount.memory, |amount| amount.gpus];
        for (unit, of) in [("cpus", cpus), ("memory_bytes", memory), ("gpus", gpus)] {
            let sample = |pool: &Pool, amount| (vec![pool.name.to_string()], of(amount) as f64);
            let sizes = site.pools().map(|(pool, _)| sample(pool, pool.total()));
            self.family(&format!("intertie_pool_{unit}"), "What a pool has.", &["pool"], sizes);
            let used = site.pools().map(|(pool, used)| sample(pool, used));
            self.family(&format!("intertie_pool_used_{unit}"), "What is held of it.", &["pool"], used);
        }
    }

    fn partners(&self, site: &Site) {
        let partners: Vec<_> = site.peers().filter(|(_, state)| state.agreements > 0).collect();
        let each = |name: &str, help, of: &dyn Fn(SiteId, &PeerState) -> Option<f64>| {
            let samples =
                partners.iter().filter_map(|(id, state)| Some((vec![site.name_of(*id)], of(*id, state)?)));
            self.family(&format!("intertie_partner_{name}"), help, &["partner"], samples);
        };
        each("connected", "Whether there is a link.", &|_, state| Some(u8::from(state.connected).into()));
        each("round_trip_seconds", "The link's round trip.", &|_, state| {
            Some(state.contact?.round_trip? as f64 / 1e6)
        });
        each("clock_offset_seconds", "By which its clock is ahead.", &|_, state| {
            Some(state.contact?.offset? as f64 / 1e3)
        });
        each("balance_credits", "What it owes; below zero, it is owed.", &|id, _| {
            Some(site.balance(id) as f64 / 1e6)
        });
        each("lent_cpu_seconds_total", "Under settled contracts.", &|id, _| {
            Some(site.account(id).lent.cpu_ms as f64 / 1e3)
        });
        each("borrowed_cpu_seconds_total", "Under settled contracts.", &|id, _| {
            Some(site.account(id).borrowed.cpu_ms as f64 / 1e3)
        });
        each("agreement_end_timestamp_seconds", "When its last agreement ends, if ever.", &|id, _| {
            let end = site.agreed_until(id).filter(|end| *end != Time::NEVER)?;
            Some(end.0 as f64 / 1e3)
        });
    }

    /// Only whole VOs, since there may be thousands of groups.
    fn vos(&self, site: &Site) {
        let vouched =
            || site.charters().filter(|one| one.vouchers.contains(&site.id()) && !one.is_dissolved());
        let sample = |vo, cpus: u64| (cpus != u64::MAX).then(|| (vec![vo_label(site, vo)], cpus as f64));
        let limits = vouched().filter_map(|one| sample(one.vo(), one.groups[0].quota.limit[Measure::Cpus]));
        self.family("intertie_vo_quota_cpus", "A VO's quota over all sites.", &["vo"], limits);
        let used =
            vouched().filter_map(|one| sample(one.vo(), site.quotas(one.vo())?.used(0)[Measure::Cpus]));
        self.family("intertie_vo_used_cpus", "What this site's jobs hold of it.", &["vo"], used);
    }
}

fn resident_bytes() -> Option<f64> {
    let pages = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse::<f64>().ok()?;
    Some(pages * rustix::param::page_size() as f64)
}

pub(super) async fn show(daemon: State) -> Result<Raw<Exposition>, Failure> {
    let read = |site: &Site| {
        let scrape = Scrape::default();
        [Scrape::site, Scrape::pools, Scrape::partners, Scrape::vos]
            .iter()
            .for_each(|read| read(&scrape, site));
        scrape
    };
    let scrape = daemon.engine.query(read).await;
    let dropped = daemon.engine.drops.by_kind();
    let dropped = dropped.map(|(kind, count)| (vec![kind.into()], count.load(Ordering::Relaxed) as f64));
    scrape.family("intertie_dropped_messages_total", "From other sites.", &["kind"], dropped);
    let has_sandbox = u8::from(daemon.abilities.sandbox.is_ok()).into();
    scrape.one("intertie_sandbox_up", "Whether guests can be isolated.", has_sandbox);
    let bytes = tokio::task::block_in_place(|| daemon.store.bytes()).map_err(Failure::failed)?;
    scrape.one("intertie_store_bytes", "The size of the store.", bytes as f64);
    scrape.one("process_start_time_seconds", "When the daemon started.", daemon.started.0 as f64 / 1e3);
    let resident = resident_bytes().map(|bytes| (vec![], bytes));
    scrape.family("process_resident_memory_bytes", "The daemon's memory.", &[], resident);
    let families = [scrape.0.gather(), daemon.counts.registry.gather()].concat();
    TextEncoder.encode_to_string(&families).map(Raw::new).map_err(Failure::failed)
}
