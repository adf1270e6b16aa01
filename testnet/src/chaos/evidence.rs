//! All that the judge gets to see. None of it comes from inside a daemon.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plan::{Load, Order};
use super::sweeps::{self, Sweep};
use crate::member::Member;

#[derive(Default, Serialize)]
pub(super) struct Evidence {
    /// Each site's CPUs.
    pub(super) cpus: BTreeMap<String, u64>,
    pub(super) stories: Vec<Story>,
    pub(super) sweeps: Vec<Sweep>,
    /// In order of their starts.
    pub(super) runs: Vec<Run>,
    pub(super) ledgers: BTreeMap<String, Ledger>,
    /// Daemons that ended by themselves, or did not answer after healing.
    pub(super) failures: Vec<String>,
    /// Each site's daemon's.
    #[serde(skip)]
    pub(super) logs: BTreeMap<String, String>,
}

/// What a client was told of one job.
#[derive(Default, Serialize)]
pub(super) struct Story {
    pub(super) order: Order,
    /// The submission's answer is one of these two.
    pub(super) id: Option<String>,
    pub(super) refusal: Option<Value>,
    /// The job's attempt in the answer to its cancel.
    pub(super) cancelled_at: Option<u32>,
    /// Each that differed from the one before.
    pub(super) views: Vec<View>,
    /// Of a job that is done.
    pub(super) stdout: String,
    /// The results of a job with large files are read as soon as it is over, and then deleted.
    pub(super) is_read: bool,
    pub(super) is_deleted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct View {
    pub(super) state: String,
    pub(super) reason: Option<String>,
    pub(super) contract: Option<String>,
    pub(super) attempt: u32,
    pub(super) exit_code: Option<u8>,
    pub(super) site: Option<String>,
}

/// One start of a job, by its own trace.
#[derive(Clone, Serialize)]
pub(super) struct Run {
    pub(super) job: String,
    pub(super) site: String,
    pub(super) contract: String,
    pub(super) attempt: u32,
    /// Its first and last line in the trace. It lived at least that long.
    pub(super) first: usize,
    pub(super) last: usize,
    pub(super) has_ended: bool,
}

#[derive(Clone, Default, Serialize)]
pub(super) struct Ledger {
    /// Why it could not be exported or verified.
    pub(super) fault: Option<String>,
    pub(super) contracts: BTreeMap<String, Contract>,
    /// Agreements, as exported.
    #[serde(skip)]
    pub(super) papers: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Contract {
    pub(super) state: String,
    pub(super) consumer: String,
    pub(super) provider: String,
    pub(super) job: String,
    pub(super) attempt: u32,
    pub(super) permit: Option<String>,
    /// Its line of the export, with every signed document.
    #[serde(skip)]
    pub(super) bytes: String,
}

impl View {
    pub(super) fn is_live(&self) -> bool {
        matches!(self.state.as_str(), "waiting" | "running")
    }
}

impl Story {
    pub(super) fn note(&mut self, view: View) {
        if self.views.last() != Some(&view) {
            self.views.push(view);
        }
    }

    pub(super) fn state(&self) -> &str {
        let unseen = if self.refusal.is_some() { "refused" } else { "unanswered" };
        self.views.last().map_or(unseen, |view| &view.state)
    }

    /// Whether its client has nothing left to do for it.
    pub(super) fn is_tidy(&self) -> bool {
        let has_results = self.order.load != Load::None && self.id.is_some() && self.state() != "lost";
        self.is_over() && (self.is_deleted || !has_results)
    }

    pub(super) fn is_over(&self) -> bool {
        self.views.last().map_or(self.refusal.is_some(), |view| !view.is_live())
    }
}

/// Reads what `job.sh` has written.
pub(super) fn runs(trace: &str) -> Result<Vec<Run>> {
    let (mut runs, mut latest) = (Vec::new(), BTreeMap::new());
    for (number, line) in (1..).zip(trace.lines()).filter(|(_, line)| !line.starts_with(sweeps::LINE)) {
        let garbled = || format!("line {number} of the trace is garbled: {line}");
        let [event, job, site, contract, attempt, process] = line.split(' ').collect::<Vec<_>>()[..] else {
            bail!(garbled())
        };
        if event == "start" {
            latest.insert((contract, process), runs.len());
            let (job, site, contract) = (job.into(), site.into(), contract.into());
            let attempt = attempt.parse().with_context(garbled)?;
            runs.push(Run { job, site, contract, attempt, first: number, last: number, has_ended: false });
        }
        let run = &mut runs[*latest.get(&(contract, process)).with_context(garbled)?];
        (run.last, run.has_ended) = (number, event == "end");
    }
    Ok(runs)
}

pub(super) fn by_job(runs: &[Run]) -> BTreeMap<&str, Vec<&Run>> {
    let mut jobs: BTreeMap<_, Vec<_>> = BTreeMap::new();
    runs.iter().for_each(|run| jobs.entry(run.job.as_str()).or_default().push(run));
    jobs
}

impl Ledger {
    /// Leaves the export in the site's folder.
    pub(super) fn of(member: &Member) -> Self {
        let export = || {
            let (text, file) = (member.text(&["ledger", "export"])?, member.dir.join("ledger.json"));
            std::fs::write(&file, &text)?;
            let fault =
                member.text(&["verify", &file.to_string_lossy()]).err().map(|error| error.to_string());
            anyhow::Ok(Self { fault, ..Self::parse(&text)? })
        };
        export().unwrap_or_else(|error| Self::faulty(format!("{error:#}")))
    }

    pub(super) fn faulty(why: String) -> Self {
        Self { fault: Some(why), ..Self::default() }
    }

    /// An export has an item a line.
    fn parse(text: &str) -> Result<Self> {
        let mut ledger = Self::default();
        for line in text.lines().filter_map(|line| line.strip_suffix(',')) {
            let item: Value = serde_json::from_str(line)?;
            let summary = &item["contract"]["summary"];
            if let Some(id) = summary["id"].as_str() {
                ledger
                    .contracts
                    .insert(id.into(), Contract { bytes: line.into(), ..Contract::deserialize(summary)? });
            }
            ledger.papers.extend(item["paper"].as_str().map(str::to_owned));
        }
        Ok(ledger)
    }
}
