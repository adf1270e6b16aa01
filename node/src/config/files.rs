//! `[files]`: how much one job may bring, fill and leave. The defaults follow the size of the site's disks.

use intertie_host::disk::{Disk, MEBIBYTE, Whose};
use intertie_protocol::{Size, Span};
use serde::Deserialize;

use super::Typed;

/// The default for inputs and for output on a large disk.
const USUAL_LIMIT: u64 = 16 << 30;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    input_limit: Option<Typed<Size>>,
    output_limit: Option<Typed<Size>>,
    pub(crate) disk_limit: Option<Typed<Size>>,
    cache_limit: Option<Typed<Size>>,
    pub keep_results: Typed<Span>,
    /// The disk of the site's folder, and the one that jobs work on.
    #[serde(skip)]
    pub(super) disks: [Disk; 2],
}

impl Default for Files {
    fn default() -> Self {
        let (input_limit, output_limit, disk_limit, cache_limit) = Default::default();
        let (keep_results, disks) = (Typed(Span::days(30)), [Disk::ENDLESS; 2]);
        Self { input_limit, output_limit, disk_limit, cache_limit, keep_results, disks }
    }
}

impl Files {
    fn limit(&self, typed: Option<Typed<Size>>, part: u64) -> u64 {
        let usual = self.disks.iter().map(|disk| disk.part(part)).fold(USUAL_LIMIT, u64::min);
        typed.map_or(usual, |size| size.0.0)
    }

    pub(crate) fn input_limit(&self) -> u64 {
        self.limit(self.input_limit, 4)
    }

    pub(crate) fn output_limit(&self) -> u64 {
        self.limit(self.output_limit, 3)
    }

    pub(crate) fn cache_limit(&self) -> u64 {
        self.cache_limit.map_or(self.disks[0].part(4), |size| size.0.0)
    }

    /// The most that one job may book, and all guests together. It is never more than guests may fill of the disk.
    pub(crate) fn disk_limit(&self) -> u64 {
        let [_, work] = self.disks;
        let possible = work.size.saturating_sub(work.floor(Whose::Guest));
        let whole = |bytes: u64| bytes / MEBIBYTE * MEBIBYTE;
        self.disk_limit.map_or(whole(possible / 2), |size| size.0.0.min(whole(possible)))
    }

    /// The default for what the site keeps for one partner's jobs. It has room for the inputs of any one job.
    pub(super) fn partner_files(&self) -> u64 {
        let [own, _] = self.disks;
        own.part(4).min(intertie_core::Limits::default().partner_files).max(self.input_limit())
    }
}
