//! `intertie key`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use intertie_core::Identity;
use intertie_host::clock::now;
use serde_json::json;

use super::client::{Client, Unreachable};
use crate::screen::{Screen, fields, table, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the site's working keys
    List,
    /// Replace the working key; jobs run on, and what the old key has signed stays valid
    Rotate(Root),
    /// Replace a working key that may be stolen: partners drop what it has asked for and has not begun
    Revoke(Root),
}

#[derive(clap::Args)]
pub(super) struct Root {
    /// The site's root key, if it is kept elsewhere [default: keys/root.key]
    #[arg(long, value_name = "FILE")]
    root: Option<PathBuf>,
}

fn list(Identity { key, earlier, revocation, .. }: &Identity, screen: Screen) -> Result<()> {
    let state = |serial| match revocation {
        _ if serial == key.certificate().serial => "current",
        Some(revocation) if serial <= revocation.serial => "revoked",
        _ => "replaced",
    };
    let all = earlier.iter().chain([key.certificate()]);
    let rows: Vec<_> = all
        .map(|one| (one.serial, state(one.serial), one.issued.to_string(), hex::encode(one.key)))
        .collect();
    let view = |(serial, state, issued, key): &_| json!({ "serial": serial, "state": state, "issued": issued, "key": key });
    screen.show(&rows.iter().map(view).collect::<Vec<_>>(), |_| {
        let row = |(serial, state, issued, key): &(u32, &str, String, String)| {
            vec![serial.to_string(), (*state).into(), when(issued), crate::screen::short(key)]
        };
        table(&["serial", "state", "issued", "key"], rows.iter().map(row))
    })
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let (revokes, root) = match self {
            Self::List => return list(&client.folder.identity()?, screen),
            Self::Rotate(Root { root }) => (false, root),
            Self::Revoke(Root { root }) => (true, root),
        };
        let serial = client.folder.replace_key(root.as_deref(), revokes, now())?;
        let in_use = match super::maintenance::restart(client, false) {
            Err(error) if error.is::<Unreachable>() => false,
            status => status
                .context("the new key is written, and is used from the daemon's next start")
                .map(|_| true)?,
        };
        screen.show(&json!({ "serial": serial, "revoked": revokes, "in_use": in_use }), |_| {
            let since = if in_use { "in use now" } else { "in use from the daemon's next start" };
            let next =
                "look over `intertie agreement list` and `intertie contract list` for what you did not sign";
            fields([
                ("working key", Some(format!("serial {serial}, {since}"))),
                ("earlier keys", Some(if revokes { "revoked" } else { "replaced" }.into())),
                ("next", Some("copy keys/ to where you keep it: partners refuse an older copy".into())),
                ("then", revokes.then(|| next.into())),
            ])
        })
    }
}
