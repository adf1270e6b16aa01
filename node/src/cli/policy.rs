//! `intertie policy`.

use std::path::PathBuf;

use anyhow::Result;

use super::client::Client;
use super::screen::{Screen, or_dash, table};
use crate::api::vo_types::{PolicyChange, PolicyView};
use crate::config::{Difference, Loaded};
use crate::folder::Folder;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Check a config, and show how it differs from the one in force; needs no daemon
    Check {
        /// [default: the site's site.toml]
        file: Option<PathBuf>,
    },
    /// Put site.toml in force, all of it or none; SIGHUP does the same
    Reload,
}

impl Command {
    pub(super) fn run(self, folder: Folder, screen: Screen) -> Result<()> {
        let Self::Check { file } = self else {
            let done: PolicyChange = Client::new(folder, None)?.post(&["policy", "reload"], &())?;
            return screen.show(&done, |done| {
                format!("Policy {} is in force.{}", done.version, listing(&done.changes))
            });
        };
        let in_force = Client::new(folder.clone(), None)
            .and_then(|client| client.get::<PolicyView>(&["policy"], &[]))
            .ok();
        let as_root = in_force.as_ref().is_none_or(|policy| policy.as_root);
        let new = Loaded::read(&file.unwrap_or(folder.config()), as_root, crate::daemon::now())?;
        let (old, than) = match in_force {
            Some(policy) => (policy.text, format!("Policy {} is in force", policy.version)),
            None => (
                std::fs::read_to_string(folder.config()).ok(),
                "No daemon answers, so it is compared with site.toml".into(),
            ),
        };
        let changes = new.since(&old.unwrap_or_default())?;
        let checked = serde_json::json!({ "valid": true, "version": new.version(), "changes": changes });
        let verdict = if changes.is_empty() { "nothing would change." } else { "this would change:" };
        screen.show(&checked, |_| {
            format!("Valid, as version {}. {than}; {verdict}{}", new.version(), listing(&changes))
        })
    }
}

fn listing(changes: &[Difference]) -> String {
    let row = |one: &Difference| {
        vec![
            one.key.clone(),
            or_dash(one.old.as_ref()),
            or_dash(one.new.as_ref()),
            if one.needs_restart { "needs a restart" } else { "" }.into(),
        ]
    };
    if changes.is_empty() {
        String::new()
    } else {
        format!("\n\n{}", table(&["key", "from", "to", ""], changes.iter().map(row)))
    }
}
