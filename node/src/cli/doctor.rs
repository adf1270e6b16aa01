//! `intertie doctor`. It asks the daemon what only the daemon knows, and without one tries for itself.

mod cluster;
mod files;
mod machine;
mod network;

use std::process::ExitCode;

use anyhow::Result;
use intertie_api_types::site::{PeerView, Status};
use serde::Serialize;

use super::client::{Client, Unreachable};
use crate::config::Loaded;
use crate::folder::Folder;
use crate::screen::{Screen, plain};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Finding {
    state: State,
    finding: String,
    /// Null only if all is well.
    remedy: Option<String>,
}

impl Finding {
    fn ok(finding: impl Into<String>) -> Self {
        Self { state: State::Ok, finding: finding.into(), remedy: None }
    }

    fn warning(finding: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { state: State::Warning, finding: finding.into(), remedy: Some(remedy.into()) }
    }

    fn failed(finding: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { state: State::Failed, ..Self::warning(finding, remedy) }
    }

    /// Its problems, or else that all is well.
    fn all_or(problems: impl IntoIterator<Item = Self>, well: impl Into<String>) -> Vec<Self> {
        let problems: Vec<_> = problems.into_iter().collect();
        if problems.is_empty() { vec![Self::ok(well)] } else { problems }
    }
}

#[derive(Serialize)]
struct Checked {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

/// What the checks look at.
struct Patient {
    folder: Folder,
    client: Client,
    /// `None` while the daemon is down.
    status: Option<Status>,
    /// Those with an agreement in force.
    partners: Vec<PeerView>,
}

fn daemon(folder: &Folder, answer: &Result<Status>) -> Finding {
    match answer {
        Ok(status) if status.version == env!("CARGO_PKG_VERSION") => {
            Finding::ok(format!("{} is running", status.name))
        }
        Ok(status) => Finding::warning(
            format!("it runs version {}, and this command is {}", status.version, env!("CARGO_PKG_VERSION")),
            "stop it and start it again; jobs run on",
        ),
        Err(error) if error.is::<Unreachable>() => {
            Finding::warning("it is not running, so partners were not asked", folder.start_command())
        }
        Err(error) => Finding::failed(format!("{error:#}"), "do what that says, and see the daemon's log"),
    }
}

pub(super) fn run(folder: Folder, screen: Screen) -> Result<ExitCode> {
    let client = Client::new(folder.clone(), None)?;
    let answer = client.get::<Status>(&["status"], &[]);
    // Its own trials must have the daemon's rights, and root can only read on a running daemon's behalf.
    if answer.is_err() || !rustix::process::geteuid().is_root() {
        folder.require_owner()?;
    }
    let mut partners: Vec<PeerView> = if answer.is_ok() { client.get(&["peers"], &[])? } else { vec![] };
    partners.retain(|peer| peer.agreements > 0);
    let is_root =
        answer.as_ref().map_or(rustix::process::geteuid().is_root(), |status| status.policy.as_root);
    let (running, loaded) =
        (daemon(&folder, &answer), Loaded::read(&folder.config(), is_root, intertie_host::clock::now()));
    let patient = Patient { folder, client, status: answer.ok(), partners };
    let with_config = |check: fn(&Patient, &Loaded) -> Vec<Finding>| match &loaded {
        Ok(loaded) => check(&patient, loaded),
        Err(_) => vec![Finding {
            state: State::Skipped,
            ..Finding::warning("it needs the config", "mend that first")
        }],
    };
    let checks = [
        ("daemon", vec![running]),
        ("config", vec![files::config(&patient, &loaded)]),
        ("keys", files::keys(&patient)),
        ("ports", with_config(network::ports)),
        ("tls", with_config(network::tls)),
        ("reachability", with_config(network::reachability)),
        ("clock", machine::clock(&patient)),
        ("sandbox", with_config(machine::sandbox)),
        ("users", vec![machine::users(&patient)]),
        ("batch system", with_config(cluster::batch_system)),
        ("trial jobs", if loaded.is_ok() { with_config(cluster::trials) } else { vec![] }),
        ("store", files::store(&patient)),
    ];
    let named =
        |(check, findings): (_, Vec<_>)| findings.into_iter().map(move |finding| Checked { check, finding });
    let all: Vec<_> = checks.into_iter().flat_map(named).collect();
    screen.show(&all, |all| all.iter().map(lines).collect::<Vec<_>>().join("\n"))?;
    Ok(if all.iter().any(|one| one.finding.state == State::Failed) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn lines(Checked { check, finding: Finding { state, finding, remedy } }: &Checked) -> String {
    let state = match state {
        State::Ok => "ok",
        State::Warning => "WARNING",
        State::Failed => "FAILED",
        State::Skipped => "skipped",
    };
    let all =
        finding.lines().map(plain).chain(remedy.iter().map(|remedy| format!("remedy: {}", plain(remedy))));
    format!("{state:9}{check:14}{}", all.collect::<Vec<_>>().join(&format!("\n{:23}", "")))
}
