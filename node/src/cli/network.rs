//! `intertie network`.

use anyhow::Result;
use intertie_api_types::reservations::LinkView;
use intertie_protocol::Size;

use super::client::Client;
use crate::screen::{Screen, or_dash, table};

pub(super) fn show(probe: bool, client: &Client, screen: Screen) -> Result<()> {
    let links: Vec<LinkView> =
        if probe { client.post(&["network", "probe"], &())? } else { client.get(&["network"], &[])? };
    screen.show(&links, |links| {
        if links.is_empty() {
            return "No link to a partner has been measured yet. An admin \
                 can run `intertie network --probe`."
                .into();
        }
        let row = |link: &LinkView| {
            vec![
                link.from.clone(),
                link.to.clone(),
                or_dash(link.bytes_per_s.map(|rate| format!("{}/s", Size(rate)))),
                or_dash(link.round_trip_ms.map(|millis| format!("{millis:.1} ms"))),
                or_dash(link.samples),
                or_dash(link.predictor.as_ref()),
                or_dash(link.error.map(|error| format!("{:.0}%", error * 100.0))),
            ]
        };
        table(
            &["from", "to", "bandwidth", "round trip", "samples", "predictor", "error"],
            links.iter().map(row),
        )
    })
}
