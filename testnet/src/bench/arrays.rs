//! Arrays: short tasks at a partner, a million tasks at home, and a sweep that must keep two partners busy.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::Value;

use super::bed::{Bed, lend};
use super::figure::Figure;
use super::forwarding::in_front_of;
use super::peer::{Kind, Peer};
use super::{Size, mebibytes, median_of, seconds};
use crate::member::Member;

/// The CPUs of each partner in the sweep.
const SWEEP_CPUS: u64 = 4;

/// Submits an array, and returns its number.
fn submit(home: &Member, tasks: usize, rest: &[&str]) -> Result<String> {
    let flags = ["submit", "--parsable", "--time", "1m", "--array", &format!("1-{tasks}")];
    Ok(home.text(&[&flags, rest].concat())?.trim().into())
}

fn run_at_partner(bed: &Bed, tasks: usize) -> Result<()> {
    let array = submit(bed.home(), tasks, &["--at", "partner", "--", "/bin/true"])?;
    bed.home().text(&["job", "wait", &array]).map(drop)
}

/// Tasks a second, in the median of so many rounds. `run` says how many seconds a round has taken.
fn rate(rounds: usize, tasks: usize, mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
    median_of(rounds, || Ok(tasks as f64 / run()?))
}

fn with_xargs(tasks: usize) -> Result<()> {
    let status =
        Command::new("sh").args(["-c", &format!("seq {tasks} | xargs -P2 -n1 /bin/true")]).status()?;
    ensure!(status.success(), "xargs has failed");
    Ok(())
}

pub(super) fn tasks(size: Size) -> Result<Vec<Figure>> {
    let (rounds, tasks) = (size.of(5), size.of(5000));
    let own = Bed::pair(2).and_then(|bed| rate(rounds, tasks, || seconds(|| run_at_partner(&bed, tasks))))?;
    let in_hyperqueue =
        |peer: &mut Peer| rate(rounds, tasks, || Ok(peer.sh(&tasks.to_string())?.trim().parse()?));
    let figure = || Figure::new("tasks done at a partner, local backend", own, "/s");
    Ok(vec![
        figure().beside("HyperQueue", Kind::HyperQueue.measure(in_hyperqueue)?).ratio_at_least(1.2),
        figure().beside("xargs -P2", rate(rounds, tasks, || seconds(|| with_xargs(tasks)))?),
    ])
}

/// Slurm's own array has a tenth of the tasks, since its rate is steady and the whole would take minutes.
pub(super) fn in_slurm(size: Size) -> Result<Vec<Figure>> {
    let (path, tasks) = (std::env::var("PATH").context("there is no PATH")?, size.of(5000));
    let measure = |peer: &mut Peer| {
        let theirs = rate(1, tasks / 10, || seconds(|| peer.run_array(tasks / 10)))?;
        let bed = in_front_of(peer, Bed::new()?, path)?;
        let own = rate(size.of(3), tasks, || seconds(|| run_at_partner(&bed, tasks)))?;
        Ok(Figure::new("tasks done at a partner, in Slurm", own, "/s")
            .beside("its own sbatch --array", theirs))
    };
    Ok(Vec::from_iter(Kind::Slurm.measure(measure)?.map(|figure| figure.ratio_at_least(10.0))))
}

/// The submission prints each task's id, as it does by default.
pub(super) fn million(size: Size) -> Result<Vec<Figure>> {
    let (bed, tasks, mut ids) = (Bed::pair(2)?, size.of(1_000_000), String::new());
    let (home, indices) = (bed.home(), format!("1-{tasks}"));
    let submit =
        || home.text(&["submit", "--array", &indices, "--", "sleep", "60"]).map(|printed| ids = printed);
    let submitting = seconds(submit)?;
    ensure!(ids.lines().count() == tasks, "`submit` has not printed an id for each task");
    let array = home.json(&["job", "show", ids.lines().last().unwrap_or_default()])?["array"].take();
    let array = array.as_str().context("a task has no array")?;
    let cancelling = seconds(|| home.text(&["job", "cancel", array]))?;
    let counts = home.json(&["job", "show", array])?["tasks"].take();
    ensure!(counts["cancelled"] == tasks, "not all tasks are cancelled: {counts}");
    Ok(vec![
        Figure::new(format!("submitting {tasks} tasks"), submitting, "s").under(1.0),
        Figure::new("cancelling them", cancelling, "s").under(2.0),
        Figure::new("the daemon's peak memory with them", mebibytes(home.process()?.peak_memory()?), "MiB")
            .under(100.0),
    ])
}

fn time_of(task: &Value, field: &str) -> Result<f64> {
    let time: Timestamp = task[field].as_str().with_context(|| format!("a task has not {field}"))?.parse()?;
    Ok(time.as_duration().as_secs_f64())
}

/// Gives the percentage of a partner's CPU time that tasks have used, from the submission to the start of the last task.
fn busy(tasks: &[Value], partner: &Member) -> Result<f64> {
    let starts = tasks.iter().map(|task| time_of(task, "started")).collect::<Result<Vec<_>>>()?;
    let (first, last) = (time_of(&tasks[0], "submitted")?, starts.iter().copied().fold(0.0, f64::max));
    let there = tasks.iter().zip(starts).filter(|(task, _)| task["site"] == partner.name);
    let used =
        there.map(|(task, start)| Ok(time_of(task, "ended")?.min(last) - start)).sum::<Result<f64>>()?;
    Ok(100.0 * used / (SWEEP_CPUS as f64 * (last - first)))
}

/// Home is a Slurm of two CPUs, and has two idle partners.
pub(super) fn sweep(size: Size) -> Result<Vec<Figure>> {
    let measure = |peer: &mut Peer| {
        let mut bed = Bed::new()?;
        bed.add("home", &["--backend", "slurm"], &[("SLURM_CONF", peer.slurm_conf().display().to_string())])?;
        for name in ["south", "east"] {
            bed.add(name, &["--cpus", &SWEEP_CPUS.to_string()], &[])?;
            lend(&bed.sites[bed.sites.len() - 1], SWEEP_CPUS, bed.home())?;
        }
        let array = submit(bed.home(), size.of(120).max(20), &["--", "sleep", &size.of(10).to_string()])?;
        bed.home().text(&["job", "wait", &array])?;
        let tasks = bed.home().list(&["jobs"])?;
        let figure = |site: &Member| {
            Ok(Figure::new(format!("a sweep's use of {}", site.name), busy(&tasks, site)?, "%").over(90.0))
        };
        bed.sites[1..].iter().map(figure).collect()
    };
    Ok(Kind::SmallSlurm.measure(measure)?.unwrap_or_default())
}
