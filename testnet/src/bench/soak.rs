//! Two daemons under a steady load for half an hour: whether anything grows that should not.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::bed::{Bed, await_done, id_of, submit};
use super::figure::Figure;
use super::{Size, disk_use, mebibytes, median};
use crate::api::Session;

const JOBS_A_SECOND: usize = 20;

/// Of both sites together.
struct Sample {
    memory: f64,
    threads: f64,
    descriptors: f64,
    disk: f64,
    job_folders: f64,
}

fn sample(bed: &Bed) -> Result<Sample> {
    let sum =
        |of: &dyn Fn(&crate::member::Member) -> Result<f64>| bed.sites.iter().map(of).sum::<Result<f64>>();
    Ok(Sample {
        memory: sum(&|site| Ok(mebibytes(site.process()?.memory()?)))?,
        threads: sum(&|site| Ok(site.process()?.threads()? as f64))?,
        descriptors: sum(&|site| Ok(site.process()?.descriptors()? as f64))?,
        disk: sum(&|site| Ok(mebibytes(disk_use(&site.dir.join("store"))?)))?,
        job_folders: sum(&|site| Ok(site.dir.join("jobs").read_dir()?.count() as f64))?,
    })
}

/// Jobs in both directions, a fifth with output; and a job and a reservation that are cancelled.
fn one_second(bed: &Bed) -> Result<()> {
    let job = |number: usize| {
        let (home, host) = (&bed.sites[number % 2], &bed.sites[1 - number % 2]);
        let command = if number.is_multiple_of(5) { "hostname" } else { "true" };
        Ok((home, submit(home, &json!({ "command": [command], "at": host.name, "time_s": 60 }))?))
    };
    let jobs = (0..JOBS_A_SECOND).map(job).collect::<Result<Vec<_>>>()?;
    let session = Session::open(bed.home())?;
    let asked = [
        ("jobs", json!({ "command": ["sleep", "60"] })),
        ("reservations", json!({ "at": "partner", "cpus": 1 })),
    ];
    for (route, request) in asked {
        let id = id_of(&session.post(route, &request)?)?;
        session.post(&format!("{route}/{id}/cancel"), &json!({}))?;
    }
    jobs.iter().try_for_each(|(home, id)| await_done(home, id).map(drop))
}

/// The first third fills the store's cache, and the last is compared with the second.
pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let (bed, begun, third) = (Bed::pair(8)?, Instant::now(), size.of(600));
    let each_second = |second: usize| {
        one_second(&bed)?;
        std::thread::sleep(Duration::from_secs(second as u64).saturating_sub(begun.elapsed()));
        sample(&bed)
    };
    let samples = (0..=3 * third).map(each_second).collect::<Result<Vec<_>>>()?;
    let in_third = |index: usize| &samples[index * third..=(index + 1) * third];
    let level = |what: &str, of: fn(&Sample) -> f64, unit| {
        let [middle, last] =
            [1, 2].map(|index| median(&mut in_third(index).iter().map(of).collect::<Vec<_>>()));
        Figure::new(format!("{what}, last third"), last, unit).beside("second third", middle)
    };
    let [middle, last] = [1, 2].map(|index| {
        (in_third(index)[third].disk - in_third(index)[0].disk) * 1024.0
            / (third * (JOBS_A_SECOND + 2)) as f64
    });
    Ok(vec![
        level("memory of both sites", |one| one.memory, "MiB").ratio_at_most(1.1),
        level("threads", |one| one.threads, "").ratio_at_most(1.1),
        level("descriptors", |one| one.descriptors, "").ratio_at_most(1.1),
        level("job folders", |one| one.job_folders, "").under(JOBS_A_SECOND as f64),
        Figure::new("both stores' growth for a job, last third", last, "KiB")
            .beside("second third", middle)
            .ratio_at_most(1.25),
    ])
}
