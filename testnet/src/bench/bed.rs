//! Real sites for one benchmark, which go when it ends.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::api::{self, Session};
use crate::member::{Member, eventually};

pub(super) struct Bed {
    pub(super) sites: Vec<Member>,
    dir: TempDir,
}

impl Bed {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { sites: vec![], dir: tempfile::tempdir()? })
    }

    /// Makes a home of one CPU, and a partner that lends all of its own.
    pub(super) fn pair(cpus: u64) -> Result<Self> {
        let mut bed = Self::new()?;
        bed.add("home", &["--cpus", "1"], &[])?;
        bed.add("partner", &["--cpus", &cpus.to_string()], &[])?;
        lend(bed.partner(), cpus, bed.home()).map(|()| bed)
    }

    pub(super) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(super) fn home(&self) -> &Member {
        &self.sites[0]
    }

    pub(super) fn partner(&self) -> &Member {
        &self.sites[1]
    }

    /// Makes a site with these flags for `init`, and starts it.
    pub(super) fn add(&mut self, name: &str, flags: &[&str], env: &[(&'static str, String)]) -> Result<()> {
        // The command remembers the hashes of files there.
        let cache = ("XDG_CACHE_HOME", self.dir().join("cache").display().to_string());
        let site = Member { env: [env, &[cache]].concat(), outlives: false, ..Member::new(self.dir(), name) };
        site.text(&[&["init", name, "--listen", &crate::ports::free_address()?], flags].concat())?;
        self.sites.push(site);
        let status = self.sites[self.sites.len() - 1].start()?;
        let problem = &status["enforced"]["sandbox_problem"];
        ensure!(problem.is_null(), "the benchmarks run with the sandbox on, and there is none: {problem}");
        Ok(())
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        self.sites.iter().for_each(|site| drop(site.stop()));
    }
}

/// Makes an agreement for so many CPUs each way, and waits until the borrower has heard the lender's advert.
pub(super) fn lend(lender: &Member, cpus: u64, borrower: &Member) -> Result<()> {
    let amount = format!("cpus={cpus}");
    borrower.text(&["join", lender.text(&["invite", "--give", &amount, "--take", &amount])?.trim()])?;
    borrower.await_adverts(&[lender])
}

/// Describes a job that does nothing, at that site.
pub(super) fn idle_job(at: &Member) -> Value {
    json!({ "command": ["true"], "at": at.name, "time_s": 60 })
}

pub(super) fn submit(home: &Member, job: &Value) -> Result<String> {
    id_of(&Session::open(home)?.post("jobs", job)?)
}

pub(super) fn id_of(answer: &Value) -> Result<String> {
    Ok(answer["id"].as_str().with_context(|| format!("there is no id in {answer}"))?.into())
}

/// Returns the job, which has exited with 0.
pub(super) fn await_done(home: &Member, id: &str) -> Result<Value> {
    let look = || {
        Ok(api::json(home, "GET", &format!("jobs/{id}?wait_s=4"), &[]).filter(|job| !job["ended"].is_null()))
    };
    let job = eventually("a job to end", look)?;
    ensure!(job["state"] == "done", "a job went wrong: {job}");
    Ok(job)
}
