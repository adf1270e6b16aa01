//! `intertie-testnet demo`: a small site gets more work than it can hold.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use intertie::screen::{Screen, short, table, tell};
use serde::Serialize;
use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::federation::{EVERYTHING, Federation};
use crate::member::{Member, eventually};

const SITES: [(&str, u64); 3] = [("village", 1), ("north", 3), ("south", 3)];
const NUMBERS: Range<u64> = 1_000_000_000..1_000_040_000;
const PARTS: usize = 10;

#[derive(Serialize)]
struct Report {
    jobs: Vec<Ran>,
    primes: u64,
}

#[derive(Serialize)]
struct Ran {
    id: String,
    site: String,
    primes: u64,
    contract: String,
    valid: bool,
}

pub(crate) fn run(screen: Screen) -> Result<()> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let dir = tempfile::Builder::new().prefix("intertie-demo-").tempdir()?;
    tell("Starting three sites on loopback: village has 1 CPU, north and south have 3 each.");
    let federation = Federation::create(dir.path(), &SITES.map(|(name, cpus)| (name.to_owned(), cpus)))?;
    let report = federation
        .start(&EVERYTHING)
        .and_then(|_| count_primes(&federation.members[0], dir.path(), &interrupted));
    federation.stop()?;
    dir.close()?;
    ensure!(!interrupted.load(Ordering::Relaxed), "interrupted; the sites are stopped and removed");
    screen.show(&report?, |report| {
        let row = |job: &Ran| {
            let verdict = if job.valid { "verified" } else { "NOT VALID" };
            vec![
                short(&job.id),
                job.site.clone(),
                job.primes.to_string(),
                short(&job.contract),
                verdict.into(),
            ]
        };
        let away = report.jobs.iter().filter(|job| job.site != SITES[0].0).count();
        format!(
            "\n{}\n\n{} primes in all, which a direct count confirms. {away} of {PARTS} jobs \
             ran at a partner.\n\
             The sites are stopped and removed. For some to play with: intertie-testnet up --dir FOLDER",
            table(&["job", "ran at", "primes", "contract", "signatures"], report.jobs.iter().map(row)),
            report.primes,
        )
    })
}

fn field(value: &Value, name: &str) -> Result<String> {
    value[name].as_str().map(str::to_owned).with_context(|| format!("an answer lacks `{name}`: {value}"))
}

fn count_primes(home: &Member, dir: &Path, interrupted: &AtomicBool) -> Result<Report> {
    for agreement in home.list(&["agreement", "list"])? {
        let (partner, id) = (field(&agreement, "partner")?, field(&agreement, "id")?);
        tell(&format!("{} and {partner} have signed agreement {}.", home.name, short(&id)));
    }
    let write = |name: &str, text: &str| {
        std::fs::write(dir.join(name), text).map(|()| dir.join(name).display().to_string())
    };
    let script = write("primes.awk", include_str!("demo/primes.awk"))?;
    let numbers = write("numbers.txt", &NUMBERS.map(|number| format!("{number}\n")).collect::<String>())?;
    tell(&format!(
        "Submitting {PARTS} jobs at {}, to count the primes in a file of {} numbers.",
        home.name,
        NUMBERS.count()
    ));
    // An input beneath the current folder would keep its path from there.
    std::env::set_current_dir(dir)?;
    let submit = |part| {
        let (part, lines) = (format!("part={part}"), format!("lines={}", NUMBERS.count().div_ceil(PARTS)));
        let flags = ["submit", "--time", "2m", "--input", &script, "--input", &numbers, "--"];
        let command = ["awk", "-v", &part, "-v", &lines, "-f", "primes.awk", "numbers.txt"];
        field(&home.json(&[flags.as_slice(), &command].concat())?, "id")
    };
    let ids = (1..=PARTS).map(submit).collect::<Result<Vec<_>>>()?;

    let mut jobs = Vec::new();
    for id in ids {
        let job = eventually("a job to end", || {
            ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
            std::thread::sleep(std::time::Duration::from_millis(100));
            Ok(Some(home.json(&["job", "show", &id])?).filter(|job| !job["ended"].is_null()))
        })?;
        let logs = home.json(&["job", "logs", &id])?;
        ensure!(job["state"] == "done", "a job failed: {} {}", job["reason"], logs["stderr"]);
        let contract = field(&job, "contract")?;
        let export = write("contract.json", &home.text(&["contract", "export", &contract])?)?;
        let valid = home.json(&["verify", &export])?["valid"] == true;
        let primes = field(&logs, "stdout")?.trim().parse()?;
        jobs.push(Ran { id, site: field(&job, "site")?, primes, contract, valid });
    }
    let primes = jobs.iter().map(|job| job.primes).sum();
    let direct = NUMBERS.filter(|number| (2..=number.isqrt()).all(|divisor| number % divisor != 0)).count();
    ensure!(primes == direct as u64, "the jobs found {primes} primes, and a direct count {direct}");
    Ok(Report { jobs, primes })
}
