//! Many real daemons on one machine, each with up to four partners.

use std::time::Duration;

use anyhow::Result;

use super::bed::{Bed, await_done, idle_job, lend, submit};
use super::figure::Figure;
use super::{Size, mebibytes, seconds};
use crate::member::{Member, eventually};

struct Measured {
    jobs_a_second: f64,
    idle_cores: f64,
    largest_memory: f64,
}

/// Whether it lists all the others, and has a link to each partner.
fn is_connected(site: &Member, count: usize) -> Result<bool> {
    let peers = site.list(&["peers"])?;
    Ok(peers.len() == count - 1
        && peers.iter().all(|peer| peer["connected"] == true || peer["agreements"] == 0))
}

fn measure(count: usize, size: Size) -> Result<Measured> {
    let mut bed = Bed::new()?;
    for number in 0..count {
        bed.add(&format!("site{number}"), &["--cpus", "2"], &[])?;
        bed.sites[number.saturating_sub(2)..number]
            .iter()
            .try_for_each(|earlier| lend(earlier, 2, &bed.sites[number]))?;
    }
    let await_all = || {
        bed.sites.iter().try_for_each(|site| {
            eventually("all sites to connect", || Ok(is_connected(site, count)?.then_some(())))
        })
    };
    await_all()?;

    let pairs: Vec<_> =
        bed.sites.windows(2).flat_map(|pair| [(&pair[0], &pair[1]), (&pair[1], &pair[0])]).collect();
    let jobs = size.of(1000);
    let took = seconds(|| {
        let submitted =
            pairs.iter().cycle().take(jobs).map(|(home, host)| Ok((*home, submit(home, &idle_job(host))?)));
        submitted
            .collect::<Result<Vec<_>>>()?
            .iter()
            .try_for_each(|(home, id)| await_done(home, id).map(drop))
    })?;

    // Links that the growth has made needless close meanwhile.
    let minute = Duration::from_secs(size.of(60) as u64);
    std::thread::sleep(minute);
    let daemons = bed.sites.iter().map(Member::process).collect::<Result<Vec<_>>>()?;
    let cpu_time = || daemons.iter().map(|daemon| daemon.cpu_time()).sum::<Result<f64>>();
    let before = cpu_time()?;
    std::thread::sleep(minute);
    let idle_cores = (cpu_time()? - before) / minute.as_secs_f64();
    let memories = daemons.iter().map(|daemon| daemon.memory()).collect::<Result<Vec<_>>>()?;
    let largest_memory = mebibytes(memories.into_iter().max().unwrap_or(0));
    await_all().map(|()| Measured { jobs_a_second: jobs as f64 / took, idle_cores, largest_memory })
}

pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let (few, many) = (size.of(10).max(2), size.of(100).max(4));
    let (small, large) = (measure(few, size)?, measure(many, size)?);
    let figure = |what, of: fn(&Measured) -> f64, unit| {
        Figure::new(format!("{what}, {many} daemons"), of(&large), unit).beside(few, of(&small))
    };
    Ok(vec![
        figure("idle CPU in all", |one| one.idle_cores, "cores").under(0.25),
        figure("jobs done at partners", |one| one.jobs_a_second, "/s"),
        figure("memory of the largest", |one| one.largest_memory, "MiB"),
    ])
}
