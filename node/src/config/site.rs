//! `[site]`: what holds for the site as a whole.

use std::str::FromStr;

use intertie_protocol::Amount;
use jiff::tz::TimeZone;
use serde::Deserialize;

use super::{Portion, Typed};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SiteWide {
    time_zone: Option<Typed<Zone>>,
    guest_share: Option<Typed<Percent>>,
}

impl SiteWide {
    pub(super) fn time_zone(&self) -> TimeZone {
        self.time_zone.as_ref().map_or(TimeZone::UTC, |zone| zone.0.0.clone())
    }

    /// The most that guests together may hold of a pool of this size. It is rounded down.
    pub(super) fn guest_share(&self, total: Amount) -> Amount {
        let Some(Typed(Percent(percent))) = self.guest_share else { return total };
        total.zip(total, |all, _| (all as f64 * percent / 100.0) as u64)
    }
}

#[derive(Clone, Debug)]
struct Zone(TimeZone);

impl FromStr for Zone {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        TimeZone::get(text).map(Self).map_err(|_| {
            format!("this machine knows no time zone {text:?}; write one like \"Europe/Berlin\", and see that tzdata is installed")
        })
    }
}

#[derive(Clone, Copy, Debug)]
struct Percent(f64);

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Portion::Percent(percent)) => Ok(Self(percent)),
            _ => Err(format!(
                "{text:?} is no percentage: write \"0%\" to \"100%\", such as \"25%\" for a quarter"
            )),
        }
    }
}
