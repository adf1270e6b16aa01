//! CSV that a spreadsheet can open without running anything.

use std::io::Write;

use anyhow::Result;
use intertie_api_types::ledger::{JobRecord, UsageView};
use serde::Serialize;

use crate::screen::plain;

pub(super) trait Row: Serialize + Default {
    /// The cells that a user or another site has chosen.
    fn texts(&mut self) -> Vec<&mut String>;
}

#[derive(Default, Serialize)]
pub(super) struct Sum {
    period: Option<String>,
    partner: String,
    vo: String,
    direction: String,
    contracts: u64,
    cpu_hours: f64,
    gpu_hours: f64,
    cost: u64,
}

impl From<UsageView> for Sum {
    fn from(UsageView { period, partner, vo, direction, totals }: UsageView) -> Self {
        let (contracts, cpu_hours, gpu_hours, cost) =
            (totals.contracts, totals.cpu_hours, totals.gpu_hours, totals.cost);
        Self { period, partner, vo, direction, contracts, cpu_hours, gpu_hours, cost }
    }
}

impl Row for Sum {
    fn texts(&mut self) -> Vec<&mut String> {
        vec![&mut self.partner, &mut self.vo]
    }
}

impl Row for JobRecord {
    fn texts(&mut self) -> Vec<&mut String> {
        let Self { name, user, home, site, partner, vo, group, pool, .. } = self;
        name.iter_mut().chain([user, home, site, partner, vo, group, pool]).collect()
    }
}

/// An apostrophe makes a formula text. Some spreadsheets also begin a new cell at a semicolon.
pub(in crate::cli) fn defuse(cell: &str) -> String {
    let piece = |piece: &str| {
        let is_formula = piece.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        format!("{}{piece}", if is_formula { "'" } else { "" })
    };
    plain(cell).split(';').map(piece).collect::<Vec<_>>().join(";")
}

pub(super) fn write<R: Row>(rows: impl Iterator<Item = Result<R>>, to: &mut impl Write) -> Result<()> {
    // The writer takes its headings from a row, and there may be none.
    let (mut sample, mut rows) = (csv::Writer::from_writer(vec![]), rows.peekable());
    rows.next_if(Result::is_err).transpose()?;
    sample.serialize(R::default())?;
    to.write_all(sample.into_inner()?.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default())?;
    let mut sheet = csv::WriterBuilder::new().has_headers(false).from_writer(to);
    for row in rows {
        let mut row = row?;
        row.texts().into_iter().for_each(|cell| *cell = defuse(cell));
        sheet.serialize(row)?;
    }
    Ok(sheet.flush()?)
}
