//! A measurement, what it stands beside, and whether it meets its target.

use anyhow::Result;
use intertie::screen::{Screen, table};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Figure {
    what: String,
    unit: &'static str,
    value: f64,
    beside: Option<String>,
    /// Absent if this machine cannot run the peer.
    beside_value: Option<f64>,
    ratio: Option<f64>,
    target: Option<String>,
    met: Option<bool>,
}

impl Figure {
    pub(super) fn new(what: impl ToString, value: f64, unit: &'static str) -> Self {
        let (beside, beside_value, ratio, target, met) = Default::default();
        Self { what: what.to_string(), unit, value, beside, beside_value, ratio, target, met }
    }

    pub(super) fn beside(self, what: impl ToString, value: impl Into<Option<f64>>) -> Self {
        let beside_value = value.into();
        let ratio = beside_value.map(|other| self.value / other);
        Self { beside: Some(what.to_string()), beside_value, ratio, ..self }
    }

    pub(super) fn ratio_at_least(self, least: f64) -> Self {
        Self {
            target: Some(format!("ratio >= {least}")),
            met: self.ratio.map(|ratio| ratio >= least),
            ..self
        }
    }

    pub(super) fn ratio_at_most(self, most: f64) -> Self {
        Self {
            target: Some(format!("ratio <= {}", rounded(most))),
            met: self.ratio.map(|ratio| ratio <= most),
            ..self
        }
    }

    pub(super) fn over(self, limit: f64) -> Self {
        Self { target: Some(format!("> {limit} {}", self.unit)), met: Some(self.value > limit), ..self }
    }

    pub(super) fn under(self, limit: f64) -> Self {
        Self { target: Some(format!("< {limit} {}", self.unit)), met: Some(self.value < limit), ..self }
    }
}

/// To three figures, or to a whole number.
fn rounded(value: f64) -> String {
    let scale = 10f64.powf((2.0 - value.abs().log10().floor()).clamp(0.0, 4.0));
    ((value * scale).round() / scale).to_string()
}

pub(super) fn show(figures: &[Figure], screen: Screen) -> Result<()> {
    screen.show(&serde_json::json!({ "figures": figures }), |_| {
        let row = |one: &Figure| {
            let amount = |value| format!("{} {}", rounded(value), one.unit);
            let other = one.beside_value.map_or("not run".into(), amount);
            vec![
                one.what.clone(),
                amount(one.value),
                one.beside.as_ref().map(|beside| format!("{beside}: {other}")).unwrap_or_default(),
                one.ratio.map(rounded).unwrap_or_default(),
                one.target.clone().unwrap_or_default(),
                one.met.map_or("", |met| if met { "met" } else { "missed" }).into(),
            ]
        };
        table(&["what", "measured", "beside", "ratio", "target", "result"], figures.iter().map(row))
    })
}
