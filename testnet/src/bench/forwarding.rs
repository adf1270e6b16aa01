//! Short jobs at a partner: how soon one starts, and how many are done in a second. Every job takes a command of its own.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::bed::{Bed, await_done, lend};
use super::figure::Figure;
use super::peer::{Kind, Peer};
use super::{Size, median, median_of, seconds};

/// As many as each of the peers' clusters has.
const CPUS: u64 = 16;
const AT_PARTNER: [&str; 5] = ["--at", "partner", "--time", "1m", "--"];

/// The median of the milliseconds from a call until the time that it returns, in seconds since 1970. The pauses, of up
/// to `longest` milliseconds, keep it out of step with a scheduler's timer.
fn delay(samples: usize, longest: u64, mut stamp: impl FnMut() -> Result<String>) -> Result<f64> {
    let mut rng = fastrand::Rng::with_seed(0);
    median_of(samples, || {
        std::thread::sleep(Duration::from_millis(rng.u64(..longest)));
        let asked = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
        Ok((stamp()?.trim().parse::<f64>()? - asked) * 1e3)
    })
}

fn peer_delay(peer: &mut Peer, size: Size) -> Result<f64> {
    delay(size.of(21), 2000, || peer.start_job())
}

fn run(bed: &Bed, command: &[&str]) -> Result<String> {
    bed.home().text(&[&["run"], &AT_PARTNER[..], command].concat())
}

/// Jobs a second, in the median of so many rounds.
fn rate(rounds: usize, size: Size, mut run_jobs: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let count = size.of(200);
    median_of(size.of(rounds), || Ok(count as f64 / seconds(|| run_jobs(count))?))
}

fn run_jobs(bed: &Bed, count: usize) -> Result<()> {
    let submit = |_| bed.home().text(&[&["submit"], &AT_PARTNER[..], &["true"]].concat());
    let ids = (0..count).map(submit).collect::<Result<Vec<_>>>()?;
    ids.iter().try_for_each(|id| await_done(bed.home(), id.trim()).map(drop))
}

pub(super) fn start(size: Size) -> Result<Vec<Figure>> {
    let own = Bed::pair(CPUS).and_then(|bed| delay(size.of(101), 200, || run(&bed, &["date", "+%s.%N"])))?;
    let beside = |(kind, name, times): (Kind, &str, f64)| {
        let theirs = kind.measure(|peer| peer_delay(peer, size))?;
        Ok(Figure::new("start at a partner, local backend", own, "ms")
            .beside(name, theirs)
            .ratio_at_most(1.0 / times))
    };
    [(Kind::Federation, "Slurm federation", 30.0), (Kind::Flocking, "flocking", 20.0)]
        .into_iter()
        .map(beside)
        .collect()
}

pub(super) fn throughput(size: Size) -> Result<Vec<Figure>> {
    let own = Bed::pair(CPUS).and_then(|bed| rate(5, size, |count| run_jobs(&bed, count)))?;
    let beside = |(kind, name): (Kind, &str)| {
        let theirs = kind.measure(|peer| rate(3, size, |count| peer.run_jobs(count, false)))?;
        Ok(Figure::new("jobs done at a partner, local backend", own, "/s")
            .beside(name, theirs)
            .ratio_at_least(5.0))
    };
    [(Kind::Federation, "Slurm federation, either cluster"), (Kind::Flocking, "flocking")]
        .into_iter()
        .map(beside)
        .collect()
}

/// With the partner in front of the cluster. Its `sbatch` is the first on `path`.
pub(super) fn in_front_of(peer: &Peer, mut bed: Bed, path: String) -> Result<Bed> {
    bed.add("home", &["--cpus", "1"], &[])?;
    bed.add(
        "partner",
        &["--backend", "slurm"],
        &[("SLURM_CONF", peer.slurm_conf().display().to_string()), ("PATH", path)],
    )?;
    lend(bed.partner(), CPUS, bed.home()).map(|()| bed)
}

/// Until the partner runs `sbatch`, which a script in its place notes.
fn delay_before_sbatch(peer: &Peer, size: Size, path: &str) -> Result<f64> {
    let bed = Bed::new()?;
    let script = bed.dir().join("sbatch");
    std::fs::write(
        &script,
        "#!/bin/bash\necho $EPOCHREALTIME >\"$0.ran\"\nPATH=${PATH#*:} exec sbatch \"$@\"\n",
    )?;
    std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755))?;
    // A daemon that is root submits as another user.
    std::fs::File::create(script.with_extension("ran"))?
        .set_permissions(std::fs::Permissions::from_mode(0o666))?;
    let path = format!("{}:{path}", bed.dir().display());
    let bed = in_front_of(peer, bed, path)?;
    delay(size.of(21), 500, || {
        run(&bed, &["true"]).and_then(|_| Ok(std::fs::read_to_string(script.with_extension("ran"))?))
    })
}

pub(super) fn slurm(size: Size) -> Result<Vec<Figure>> {
    let path = std::env::var("PATH").context("there is no PATH")?;
    let measure = |peer: &mut Peer| {
        let alone = (peer_delay(peer, size)?, rate(3, size, |count| peer.run_jobs(count, false))?);
        let before = delay_before_sbatch(peer, size, &path)?;
        let bed = in_front_of(peer, Bed::new()?, path.clone())?;
        Ok((alone, (before, rate(3, size, |count| run_jobs(&bed, count))?)))
    };
    let Some(((start_alone, rate_alone), (before, own))) = Kind::Slurm.measure(measure)? else {
        return Ok(vec![]);
    };
    let sibling = Kind::Federation.measure(|peer| rate(1, size, |count| peer.run_jobs(count, true)))?;
    let forwarded = || Figure::new("jobs done at a partner, in Slurm", own, "/s");
    Ok(vec![
        forwarded().beside("Slurm federation, its sibling", sibling).ratio_at_least(4.0),
        forwarded().beside("that Slurm's own users", rate_alone),
        Figure::new("time before sbatch at the partner", before, "ms")
            .beside("Slurm's own start", start_alone)
            .ratio_at_most(0.1),
    ])
}

/// After a job each, and some seconds of quiet.
pub(super) fn memory(size: Size) -> Result<Vec<Figure>> {
    let rest = || std::thread::sleep(Duration::from_secs(size.of(10) as u64));
    let mut own = Bed::pair(CPUS).and_then(|bed| {
        run(&bed, &["true"]).map(|_| rest())?;
        bed.sites
            .iter()
            .map(|site| Ok(super::mebibytes(site.process()?.memory()?)))
            .collect::<Result<Vec<_>>>()
    })?;
    let theirs =
        Kind::Federation.measure(|peer| peer.start_job().map(|_| rest()).and_then(|()| peer.memory()))?;
    Ok(vec![
        Figure::new("idle memory of two sites", own.iter().sum(), "MiB")
            .beside("Slurm federation", theirs.map(super::mebibytes)),
        Figure::new("idle memory of the larger", median(&mut own), "MiB").under(40.0),
    ])
}
