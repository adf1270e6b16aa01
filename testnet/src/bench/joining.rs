//! What real sites send while they find each other, and every two of them make an agreement.

use std::time::Duration;

use anyhow::Result;

use super::bed::{Bed, lend};
use super::figure::Figure;
use super::{Size, loopback_bytes};
use crate::member::{Member, eventually};

const RULE: &str = "\n[[standing]]\nsites = ['*']\ngive = 'cpus=1'\ntake = 'cpus=1'\n";

/// Returns the megabytes that are sent until all sites have agreed, and for a minute more. The first site invites each of
/// the others, and their standing rules do the rest.
fn measure(count: usize, size: Size) -> Result<f64> {
    let mut bed = Bed::new()?;
    for number in 0..count {
        bed.add(&format!("site{number}"), &["--cpus", "1"], &[])?;
        let (site, config) = (&bed.sites[number], bed.sites[number].dir.join("site.toml"));
        site.stop()?;
        std::fs::write(&config, std::fs::read_to_string(&config)? + RULE)?;
        site.start()?;
    }
    let before = loopback_bytes()?;
    for site in &bed.sites[1..] {
        lend(bed.home(), 1, site)?;
    }
    let has_agreed = |site: &Member| -> Result<bool> {
        let status = site.json(&["status"])?;
        Ok(["members", "partners", "connected"].iter().all(|key| status[key] == count - 1))
    };
    for site in &bed.sites {
        eventually("all sites to agree", || Ok(has_agreed(site)?.then_some(())))?;
    }
    std::thread::sleep(Duration::from_secs(size.of(60) as u64));
    Ok((loopback_bytes()? - before) / 1e6)
}

pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let (few, many) = (size.of(10).max(3), size.of(20).max(4));
    let (small, large) = (measure(few, size)?, measure(many, size)?);
    Ok(vec![
        Figure::new(format!("sent until {many} sites all agree"), large, "MB").beside(few, small).under(40.0),
    ])
}
