//! `intertie-testnet bench`: each benchmark runs beside what it is compared with.

mod admission;
mod broker;
mod flood;

use anyhow::Result;
use intertie::cli::screen::Screen;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Benchmark {
    /// Admitting a job with 1,000 groups and 100,000 live contracts, beside 100 and 10,000
    Admission,
    /// Dividing a job among 10, 30 and 100 sites, beside a limit of 10 ms
    Broker,
    /// One partner's jobs while another floods their host, beside the same in quiet
    Flood,
}

impl Benchmark {
    pub(crate) fn run(self, screen: Screen) -> Result<()> {
        if cfg!(debug_assertions) {
            intertie::cli::screen::tell(
                "This is a debug build; for figures that mean something, build with --release.",
            );
        }
        match self {
            Self::Admission => admission::run(screen),
            Self::Broker => broker::run(screen),
            Self::Flood => flood::run(screen),
        }
    }
}

/// Leaves them sorted.
fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
