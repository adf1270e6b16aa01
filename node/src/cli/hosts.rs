//! `intertie hosts`.

use std::path::Path;

use anyhow::{Context, Result};
use intertie_protocol::Size;

use crate::config::Address;
use crate::ganglia::{self, Reading};
use crate::screen::{Screen, or_dash, table};

/// A source is a file, `-`, or the address of gmond or gmetad. Without one, this machine.
pub(super) fn read(source: Option<&str>) -> Result<Vec<Reading>> {
    match source {
        None => Ok(vec![ganglia::this_machine()]),
        Some("-") => ganglia::read(std::io::stdin()).context("standard input"),
        Some(address) if !Path::new(address).exists() && address.parse::<Address>().is_ok() => {
            ganglia::fetch(address)
        }
        Some(path) => {
            let file = std::fs::File::open(path)
                .with_context(|| format!("cannot read {path}; name a dump, or a host and a port"))?;
            ganglia::read(file).with_context(|| path.to_owned())
        }
    }
}

pub(super) fn show(source: Option<&str>, screen: Screen) -> Result<()> {
    screen.show(&read(source)?, |readings| {
        let row = |one: &Reading| {
            let state = match (one.kind, one.up) {
                ("host", 0) => "down".into(),
                ("host", _) => "up".into(),
                _ => format!("{} up, {} down", one.up, one.down),
            };
            let [memory, free] =
                [one.memory_bytes, one.free_memory_bytes].map(|bytes| or_dash(bytes.map(Size)));
            let load = or_dash(one.load.map(|load| format!("{load:.2}")));
            vec![
                one.name.clone(),
                or_dash(one.cluster.as_ref()),
                state,
                or_dash(one.cpus),
                or_dash(one.speed_mhz),
                load,
                memory,
                free,
            ]
        };
        table(
            &["name", "cluster", "state", "cpus", "mhz", "load", "memory", "free"],
            readings.iter().map(row),
        )
    })
}
