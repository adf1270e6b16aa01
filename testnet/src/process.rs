//! What the kernel shows of a process.

use std::fs;

use anyhow::{Context, Result};

/// In what the kernel shows, whatever its own rate.
const TICKS_A_SECOND: f64 = 100.0;

#[derive(Clone, Copy)]
pub(crate) struct Process(pub(crate) u32);

impl Process {
    fn read(self, file: &str) -> Result<String> {
        fs::read_to_string(format!("/proc/{}/{file}", self.0)).context("a process has ended")
    }

    fn entries(self, folder: &str) -> Result<Vec<String>> {
        let entries = fs::read_dir(format!("/proc/{}/{folder}", self.0))?.flatten();
        Ok(entries.map(|entry| entry.file_name().to_string_lossy().into()).collect())
    }

    /// In bytes, by the kernel's name for it, such as `VmRSS`.
    pub(crate) fn memory(self, measure: &str) -> Result<u64> {
        let status = self.read("status")?;
        let line = status.lines().find_map(|line| line.strip_prefix(measure)?.split_whitespace().nth(1));
        Ok(line.with_context(|| format!("the kernel does not show {measure}"))?.parse::<u64>()? << 10)
    }

    /// In seconds, without its children's.
    pub(crate) fn cpu_time(self) -> Result<f64> {
        let stat = self.read("stat")?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks = fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
        Ok(ticks / TICKS_A_SECOND)
    }

    pub(crate) fn threads(self) -> Result<usize> {
        Ok(self.entries("task")?.len())
    }

    pub(crate) fn descriptors(self) -> Result<usize> {
        Ok(self.entries("fd")?.len())
    }

    pub(crate) fn descendants(self) -> Vec<Self> {
        let threads = self.entries("task").unwrap_or_default();
        let lists: String = threads.iter().flat_map(|id| self.read(&format!("task/{id}/children"))).collect();
        let children = lists.split_whitespace().flat_map(str::parse).map(Self);
        children.flat_map(|child| [child].into_iter().chain(child.descendants())).collect()
    }
}
