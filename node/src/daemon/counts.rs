//! The metrics that are counted as things happen. They begin at zero with each start.

use prometheus::{Histogram, HistogramOpts, IntCounterVec, Opts, Registry};

pub(crate) struct Counts {
    pub(crate) registry: Registry,
    pub(super) jobs_ended: IntCounterVec,
    pub(super) contracts_settled: IntCounterVec,
    pub(super) waits: Histogram,
    pub(super) syncs: Histogram,
}

impl Counts {
    pub(super) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        // A series that appeared only with its first event would hide that event from `increase`.
        let counter = |name: &str, help: &str, label, values: &[&str]| {
            let counter = IntCounterVec::new(Opts::new(name, help), &[label])?;
            values.iter().for_each(|value| counter.with_label_values(&[value]).reset());
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let histogram = |name: &str, help: &str, buckets: &[f64]| {
            let histogram = Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets.into()))?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        Ok(Self {
            jobs_ended: counter(
                "intertie_jobs_ended_total",
                "Home jobs that have ended.",
                "state",
                &["done", "failed", "cancelled", "lost", "partial"],
            )?,
            contracts_settled: counter(
                "intertie_contracts_settled_total",
                "Contracts whose receipt is countersigned.",
                "direction",
                &["home", "lent", "borrowed"],
            )?,
            waits: histogram(
                "intertie_job_wait_seconds",
                "From a home job's submission to its start.",
                &[0.1, 1.0, 10.0, 60.0, 600.0, 3600.0, 21_600.0, 86_400.0],
            )?,
            syncs: histogram(
                "intertie_store_sync_seconds",
                "What it takes to make writes durable.",
                &[0.001, 0.004, 0.016, 0.064, 0.25, 1.0, 4.0],
            )?,
            registry,
        })
    }
}
