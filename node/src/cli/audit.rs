//! `intertie audit`.

use anyhow::Result;

use super::client::Client;
use crate::daemon::Deed;
use crate::screen::{Screen, table, when};

pub(super) fn list(client: &Client, screen: Screen) -> Result<()> {
    screen.show(&client.list("audit")?, |deeds: &Vec<Deed>| {
        if deeds.is_empty() {
            return "Nothing is on record.".into();
        }
        let row = |Deed { time, who, via, action, subject, detail }: &Deed| {
            [when(time)].into_iter().chain([who, via, action, subject, detail].map(String::clone)).collect()
        };
        table(&["time", "who", "via", "action", "subject", "detail"], deeds.iter().map(row))
    })
}
