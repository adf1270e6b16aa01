//! What a VO's keeper and its home sites tell each other beside charters and releases. None of it is signed.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Invalid, Release, Signed, SiteId, Tally, Time, Usage, VoId};

/// A release, with what the keeper needs in order to move allowances by demand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub release: Signed<Release>,
    pub lines: Vec<Line>,
    /// Whether the site's admin has stopped vouching for the VO.
    pub is_leaving: bool,
}

/// The first jobs of one group that wait for its quota at one site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    pub path: String,
    /// When each job was submitted, and what it would hold and spend. The oldest comes first.
    pub jobs: Vec<(Time, Tally)>,
}

impl Report {
    /// The most jobs in all of a report's lines.
    pub const MOST_JOBS: usize = 256;

    pub fn check(&self) -> Result<(), Invalid> {
        let jobs: usize = self.lines.iter().map(|line| line.jobs.len().max(1)).sum();
        require(jobs <= Self::MOST_JOBS, "a report lists more than 256 jobs")?;
        require(self.lines.iter().all(|line| line.path.len() <= 255), "a group is longer than 255 bytes")
    }
}

/// What the keeper tells a vouching site of the other home sites.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overview {
    pub vo: VoId,
    pub issued: Time,
    /// The sum of their last releases.
    pub groups: Vec<Usage>,
    /// Those that the keeper cannot reach, whose figures are old or lacking.
    pub missing: Vec<SiteId>,
}

/// What a VO's jobs have used, from their home sites' contracts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub rows: Vec<Consumption>,
    /// The home sites whose figures are lacking.
    pub missing: Vec<SiteId>,
    /// The sites that the answering site knows to have been homes in that time. A new keeper may not know them all.
    pub others: Vec<SiteId>,
}

impl Census {
    /// The most bytes of one answer.
    pub const LARGEST: usize = 16 << 20;
}

/// What one user's jobs of one group have used at one host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumption {
    pub group: String,
    pub user: String,
    pub home: SiteId,
    pub host: SiteId,
    pub jobs: u64,
    pub cpu_ms: u64,
    pub gpu_ms: u64,
}
