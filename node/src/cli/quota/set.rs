//! `intertie quota set`, which changes only what it names.

use std::str::FromStr;

use intertie_api_types::vos::{NewQuota, QuotaView};
use intertie_protocol::{Measure, ParseError, Quota, Span, Tally};

#[derive(clap::Args)]
pub(in crate::cli) struct Set {
    /// Such as /atlas/production
    pub(super) group: String,
    /// Such as cpus=8,memory=32G,gpus=1,jobs=4,cpu-hours=1000,gpu-hours=10; gpus=unlimited lifts a limit, and unlimited all
    #[arg(required_unless_present_any = ["mode", "borrow", "lend", "period"])]
    amounts: Option<Named>,
    /// What happens at the limit: a hard cap, borrowing what others leave idle, or bursts that average out [at first: fixed]
    #[arg(long, ignore_case = true, value_parser = ["none", "fixed", "extensible", "commitment"])]
    mode: Option<String>,
    /// How far beyond the amounts it may go [at first: extensible without limit, commitment as much again]
    #[arg(long, value_name = "AMOUNTS")]
    borrow: Option<Named>,
    /// How much of them its siblings may use while it does not [at first: all]
    #[arg(long, value_name = "AMOUNTS")]
    lend: Option<Named>,
    /// Over which hours are counted: month for the calendar month in UTC, or a duration [at first: 30d]
    #[arg(long, value_name = "PERIOD", value_parser = Quota::parse_period)]
    period: Option<Span>,
}

/// The value for each measure that was typed.
#[derive(Clone, Copy, Default)]
struct Named([Option<u64>; 6]);

impl FromStr for Named {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.trim().eq_ignore_ascii_case("unlimited") {
            return Ok(Self([Some(u64::MAX); 6]));
        }
        // A tally has no word for one measure without a limit, so the text is read with two numbers in that word's place.
        let with = |number: &str| Tally::parse(&text.to_ascii_lowercase().replace("unlimited", number));
        let (one, other) = (with("0")?, with("1")?);
        Ok(Self(Measure::ALL.map(|measure| match one[measure] {
            u64::MAX => None,
            value => Some(if value == other[measure] { value } else { u64::MAX }),
        })))
    }
}

fn merged(named: Option<Named>, otherwise: impl Fn(Measure) -> u64) -> Tally {
    Tally::from_fn(|measure| {
        named.unwrap_or_default().0[measure as usize].unwrap_or_else(|| otherwise(measure))
    })
}

impl Set {
    /// `old` is the group's quota, unless the group is new.
    pub(super) fn applied_to(&self, old: Option<&QuotaView>) -> NewQuota {
        let [old_limit, old_borrow, old_lend] =
            old.map_or([Tally::UNLIMITED; 3], |old| [old.limit, old.borrow, old.lend].map(Tally::from));
        let (old_mode, limit) =
            (old.map_or("none", |old| &old.mode), merged(self.amounts, |measure| old_limit[measure]));
        let holds = Measure::ALL.iter().any(|measure| !measure.is_spent() && limit[*measure] != u64::MAX);
        let usual =
            if old_mode == "none" && (holds || old_limit == Tally::UNLIMITED) { "fixed" } else { old_mode };
        let mode = self.mode.as_deref().unwrap_or(usual).to_ascii_lowercase();
        // A commitment's usual burst cannot be told from a named one of the same size, so it only follows its limit down.
        let borrow = merged(self.borrow, |measure| {
            let is_usual =
                mode == "commitment" && mode == old_mode && old_borrow[measure] == old_limit[measure];
            old_borrow[measure].min(if is_usual { limit[measure] } else { u64::MAX })
        });
        let lend = merged(self.lend, |measure| old_lend[measure]);
        NewQuota {
            limit: limit.into(),
            mode: Some(mode),
            borrow: Some(borrow.into()),
            lend: Some(lend.into()),
            period_s: self.period.map(|period| period.0 / 1000).or(old.map(|old| old.period_s)),
            monthly: self.period.map_or(old.is_some_and(|old| old.monthly), |period| period == Quota::MONTH),
            replaces: old.map(|old| old.revision.clone()),
        }
    }
}
