//! `intertie cluster`.

use anyhow::{Result, bail};
use intertie_api_types::reservations::{ClusterView, Release};

use super::client::{Client, Id};
use crate::screen::{Screen, or_dash, short, table, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the reservations that have this site's nodes, with what each was assigned
    List,
    /// Try a held-back cluster's teardown again, and free its nodes if that works
    Release {
        id: Id,
        /// Free them without a teardown: you have cleaned them yourself
        #[arg(long)]
        clean: bool,
    },
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let Self::Release { id, clean } = self else {
            return screen.show(&client.get(&["clusters"], &[])?, |all: &Vec<_>| listing(all));
        };
        let left: Option<ClusterView> = client.post(&["clusters", &id.0, "release"], &Release { clean })?;
        if let Some(ClusterView { reason, name, .. }) = left {
            bail!(
                "it is still held back: {}; see clusters/{}/log in the site's folder",
                or_dash(reason),
                or_dash(name)
            );
        }
        screen.show(&serde_json::json!({ "released": true }), |_| {
            "Its nodes and resources are free again.".into()
        })
    }
}

fn listing(clusters: &[ClusterView]) -> String {
    if clusters.is_empty() {
        return "No reservation has nodes here.".into();
    }
    let row = |one: &ClusterView| {
        let resource = |(name, values): (_, &Vec<String>)| match &values[..] {
            [first, _, .., last] => format!("{name}={first}..{last}"),
            few => format!("{name}={}", few.join(",")),
        };
        vec![
            short(&one.id),
            one.state.to_string(),
            format!("{}@{}", one.user, one.home),
            one.pool.to_string(),
            one.size.cpus.to_string(),
            or_dash(one.setup.as_deref().map(when)),
            when(&one.start),
            when(&one.end),
            or_dash(one.profile.as_ref()),
            one.resources.iter().map(resource).collect::<Vec<_>>().join(" "),
            one.reason
                .clone()
                .or(one.within.as_deref().map(|id| format!("within {}", short(id))))
                .unwrap_or_default(),
        ]
    };
    table(
        &["id", "state", "holder", "pool", "cpus", "set-up", "start", "end", "profile", "resources", "note"],
        clusters.iter().map(row),
    )
}
