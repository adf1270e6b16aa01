//! `intertie-testnet bench`: each benchmark runs beside what it is compared with. `docs/concepts/performance.md` has the methods.

mod admission;
mod arrays;
mod bed;
mod booking;
mod broker;
mod custody;
mod daemons;
mod directory;
mod figure;
mod flood;
mod forwarding;
mod history;
mod joining;
mod peer;
mod queue;
mod ring;
mod sites;
mod soak;
mod software;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use intertie::screen::{Screen, tell};

use self::figure::Figure;

#[derive(clap::Args)]
pub(crate) struct Bench {
    name: Benchmark,
    /// At a hundredth of the size, to try the set-up; the figures then mean little
    #[arg(long)]
    quick: bool,
    #[arg(long = custody::FLAG, hide = true)]
    is_in_custody: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Benchmark {
    /// Each from `start` to `sites`, in one table
    All,
    /// From `run` to a job's start at a partner, beside Slurm federation and HTCondor flocking
    Start,
    /// Short jobs done at a partner in a second, beside the same two
    Throughput,
    /// Short jobs forwarded into Slurm, and the time before `sbatch`, beside Slurm federation and Slurm alone
    Slurm,
    /// 5,000 short tasks of an array at a partner, beside HyperQueue and xargs
    Tasks,
    /// The same into a partner's Slurm, beside that cluster's own array
    SlurmTasks,
    /// Submitting and cancelling an array of a million tasks
    Million,
    /// How busy 120 tasks of ten seconds keep two partners
    Sweep,
    /// Sending a folder over a long link, beside TCP, and again after a change, beside rsync; 200 tasks that share data; a start in an image, beside runc
    Software,
    /// Durable contracts in a second between two daemons, beside their signatures alone
    Contracts,
    /// The 1,000th and 10,000th reservation at a partner, beside scontrol's 1,000th
    Reservations,
    /// An idle site's memory, beside Slurm federation's
    Memory,
    /// A site with a million settled contracts, beside 100,000; needs 2G of disk
    History,
    /// Submitting and completing with 100,000 jobs waiting, beside 10,000
    Queue,
    /// 100 real daemons, beside 10
    Daemons,
    /// The bytes until 20 real sites all have agreements with each other, beside 10
    Joining,
    /// 1,000 simulated sites, beside 100
    Sites,
    /// The bytes a day for the directory among 5,000 simulated sites; needs 13G of memory
    Directory,
    /// Half an hour of steady load: its last third, beside its second
    Soak,
    /// Admitting a job with 1,000 groups and 100,000 live contracts, beside 100 and 10,000
    Admission,
    /// Dividing a job among 10, 30 and 100 sites, beside a limit of 10 ms
    Broker,
    /// One partner's jobs while another floods their host, beside the same in quiet
    Flood,
}

/// By how much counts and times are divided.
#[derive(Clone, Copy)]
struct Size(usize);

impl Size {
    fn of(self, full: usize) -> usize {
        full.div_ceil(self.0)
    }
}

type Measure = fn(Size) -> Result<Vec<Figure>>;

const ALL: [Measure; 16] = [
    forwarding::start,
    forwarding::throughput,
    forwarding::slurm,
    arrays::tasks,
    arrays::in_slurm,
    arrays::million,
    arrays::sweep,
    software::run,
    booking::contracts,
    booking::reservations,
    forwarding::memory,
    history::run,
    queue::run,
    daemons::run,
    joining::run,
    sites::run,
];

impl Bench {
    pub(crate) fn run(self, screen: Screen) -> Result<ExitCode> {
        if self.is_in_custody { self.measure(screen).map(|()| ExitCode::SUCCESS) } else { custody::run() }
    }

    fn measure(self, screen: Screen) -> Result<()> {
        if cfg!(debug_assertions) {
            tell("This is a debug build; for figures that mean something, build with --release.");
        }
        if self.quick {
            tell("This only tries the set-up; at a hundredth of the size the figures mean little.");
        }
        let size = Size(if self.quick { 100 } else { 1 });
        let measures: &[Measure] = match self.name {
            Benchmark::Admission => return admission::run(size, screen),
            Benchmark::Broker => return broker::run(size, screen),
            Benchmark::Flood => return flood::run(size, screen),
            Benchmark::All => &ALL,
            Benchmark::Start => &[forwarding::start],
            Benchmark::Throughput => &[forwarding::throughput],
            Benchmark::Slurm => &[forwarding::slurm],
            Benchmark::Tasks => &[arrays::tasks],
            Benchmark::SlurmTasks => &[arrays::in_slurm],
            Benchmark::Million => &[arrays::million],
            Benchmark::Sweep => &[arrays::sweep],
            Benchmark::Software => &[software::run],
            Benchmark::Contracts => &[booking::contracts],
            Benchmark::Reservations => &[booking::reservations],
            Benchmark::Memory => &[forwarding::memory],
            Benchmark::History => &[history::run],
            Benchmark::Queue => &[queue::run],
            Benchmark::Daemons => &[daemons::run],
            Benchmark::Joining => &[joining::run],
            Benchmark::Directory => &[directory::run],
            Benchmark::Sites => &[sites::run],
            Benchmark::Soak => &[soak::run],
        };
        let mut figures = Vec::new();
        let measured = measures.iter().try_for_each(|measure| measure(size).map(|more| figures.extend(more)));
        // One that fails does not cost the figures of those before it, unless it must say why in JSON.
        if measured.is_ok() || !screen.json && !figures.is_empty() {
            figure::show(&figures, screen)?;
        }
        measured
    }
}

/// Leaves them sorted.
fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn median_of(samples: usize, sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(median(&mut std::iter::repeat_with(sample).take(samples).collect::<Result<Vec<_>>>()?))
}

fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let since = Instant::now();
    work().map(|_| since.elapsed().as_secs_f64())
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// The bytes that have crossed the loopback interface, with their packets' headers and whatever else the machine sends.
fn loopback_bytes() -> Result<f64> {
    Ok(procfs::net::dev_status()?.get("lo").context("there is no loopback interface")?.sent_bytes as f64)
}

/// Of the files in that folder.
fn disk_use(folder: &Path) -> Result<u64> {
    folder.read_dir()?.map(|file| Ok(file?.metadata()?.blocks() * 512)).sum()
}
