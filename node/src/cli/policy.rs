//! `intertie policy`.

use std::path::PathBuf;

use anyhow::Result;
use intertie_api_types::vos::{Difference, PolicyChange, PolicyView};
use intertie_protocol::{Hash, Label, Name};

use super::client::Client;
use crate::config::{Config, Loaded};
use crate::folder::Folder;
use crate::screen::{Screen, or_dash, table, tell};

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

pub(super) fn reload(client: &Client, screen: Screen) -> Result<()> {
    let done: PolicyChange = client.post(&["policy", "reload"], &())?;
    // The reload may have taken away the caller's right to see it.
    let in_force = client.get::<PolicyView>(&["policy"], &[]).ok().and_then(|policy| policy.text);
    let config = in_force.and_then(|text| Config::parse(&text, &client.folder.config()).ok());
    config.iter().for_each(|config| drop(warn_of_strangers(client, config)));
    screen.show(&done, |done| format!("Policy {} is in force.{}", done.version, listing(&done.changes)))
}

pub(super) fn check(file: Option<PathBuf>, folder: &Folder, screen: Screen) -> Result<()> {
    let in_force =
        Client::new(folder.clone(), None).and_then(|client| client.get::<PolicyView>(&["policy"], &[])).ok();
    let as_root = in_force.as_ref().is_none_or(|policy| policy.as_root);
    let new = Loaded::read(&file.unwrap_or(folder.config()), as_root, intertie_host::clock::now())?;
    // Nobody else can read the key.
    let can_read = rustix::process::geteuid().is_root() || folder.require_owner().is_ok();
    if can_read && new.config.api.certificate.is_some() {
        crate::tls::load(&new.config, folder)?;
    }
    Client::new(folder.clone(), None).and_then(|client| warn_of_strangers(&client, &new.config)).ok();
    let (old, than) = match in_force {
        Some(policy) => (policy.text, format!("Policy {} is in force", policy.version)),
        None => (
            std::fs::read_to_string(folder.config()).ok(),
            "The daemon is down or you are no admin, so it is compared with site.toml".into(),
        ),
    };
    let changes = new.since(&old.unwrap_or_default())?;
    let checked = serde_json::json!({ "valid": true, "version": new.version(), "changes": changes });
    let verdict = if changes.is_empty() { "nothing would change." } else { "this would change:" };
    screen.show(&checked, |_| {
        format!("Valid, as version {}. {than}; {verdict}{}", new.version(), listing(&changes))
    })
}

/// A rule may name a VO or a site that is yet to come, or be a slip of the finger.
fn warn_of_strangers(client: &Client, config: &Config) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Known {
        name: Name,
        id: String,
    }
    let vos: Vec<Known> = client.get(&["vos"], &[])?;
    let mut sites: Vec<Known> = client.get(&["peers"], &[])?;
    sites.push(client.get(&["status"], &[])?);
    let warn = |kind, label: &Label, known: &[Known]| {
        if !known.iter().any(|one| one.id.parse().is_ok_and(|id: Hash| label.matches(&one.name, &id.0))) {
            tell(&format!("warning: a rule names the {kind} {label}, which this site does not know yet"));
        }
    };
    for (named_sites, named_vos) in config.standing.iter().map(|rule| rule.labels()) {
        named_sites.iter().for_each(|site| warn("site", site, &sites));
        named_vos.iter().filter(|vo| vo.whole_id().is_none()).for_each(|vo| warn("VO", vo, &vos));
    }
    for rule in &config.vos {
        warn("VO", &rule.name.get_ref().0, &vos);
        rule.sites().for_each(|site| warn("site", site, &sites));
    }
    Ok(())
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
