//! `intertie token`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_api_types::jobs::{Submitting, Uploaded};
use intertie_api_types::tokens::{NewToken, TokenView};
use intertie_protocol::{Hash, Span};
use intertie_runner::deputy::proofs;
use intertie_runner::mandate::Mandate;

use super::client::{Client, Id};
use crate::screen::{Screen, or_dash, short, table, tell, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print a new token, with which you act as yourself from another machine
    Create {
        /// A label for listings
        #[arg(long)]
        name: Option<String>,
        /// How long it lasts
        #[arg(long = "for", value_name = "DURATION", default_value = "30d")]
        lasts: Span,
        /// For another Unix user, if you are an admin
        #[arg(long)]
        user: Option<String>,
        /// It can only read /metrics, as Prometheus does
        #[arg(long)]
        metrics_only: bool,
        /// Its tasks of GA4GH TES may use only your files in this folder [default: all, unless the site has a deputy]
        #[arg(long, value_name = "FOLDER", conflicts_with_all = ["user", "metrics_only"])]
        files: Option<PathBuf>,
        /// Its tasks may use none of your files
        #[arg(long, conflicts_with = "files")]
        no_files: bool,
    },
    /// List your tokens, or as an admin everyone's
    List,
    /// Revoke a token, end the dashboard sessions that came from it, and cancel its TES tasks
    Revoke { id: Id },
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        match self {
            Self::Create { name, lasts, user, metrics_only, files, no_files } => {
                let mandate = files
                    .map(|folder| {
                        lend(client, &folder).with_context(|| format!("--files {}", folder.display()))
                    })
                    .transpose()?;
                let asked =
                    NewToken { name, user, lasts_s: Some(lasts.0 / 1000), metrics_only, no_files, mandate };
                let made: TokenView = client.post(&["tokens"], &asked)?;
                let (id, until) = (short(&made.id), when(&made.expires));
                tell(&format!("token {id} is for {} until {until}; it is shown only now", made.user));
                if made.files.as_deref() == Some("/") {
                    tell(
                        "tasks that come with it can read and write all your files; --files and --no-files narrow that",
                    );
                }
                screen.show(&made, |made| made.token.clone().unwrap_or_default())
            }
            Self::List => screen.show(&client.get(&["tokens"], &[])?, |all: &Vec<_>| listing(all)),
            Self::Revoke { id } => screen
                .show(&client.post(&["tokens", &id.0, "revoke"], &())?, |gone: &TokenView| {
                    format!("Token {} is revoked.", short(&gone.id))
                }),
        }
    }
}

/// Uploads a mandate for the folder, and gives its hash.
fn lend(client: &Client, folder: &Path) -> Result<String> {
    let (folder, site) = (folder.canonicalize()?, client.get::<Submitting>(&["submitting"], &[])?);
    ensure!(folder.is_dir(), "it is no folder");
    if let Some(why) = site.cannot_act_as_you {
        bail!("the site cannot act as you: {why}");
    }
    let mut mandate = Mandate::new(folder, Default::default(), None, None);
    mandate.is_for_token = true;
    let bytes = serde_json::to_vec(&mandate)?;
    if site.needs_proof {
        proofs::leave(client.folder.path(), Hash::of(&bytes))
            .context("cannot leave a proof for the site's deputy")?;
    }
    Ok(client.upload::<Uploaded>(&["inputs"], &[], bytes.into())?.inputs)
}

fn listing(tokens: &[TokenView]) -> String {
    if tokens.is_empty() {
        return "No tokens. Make one with `intertie token create`.".into();
    }
    let row = |one: &TokenView| {
        let scope = if one.metrics_only { "metrics" } else { "all" }.into();
        vec![
            short(&one.id),
            one.user.clone(),
            or_dash(one.name.as_ref()),
            scope,
            or_dash(one.files.as_ref()),
            when(&one.created),
            when(&one.expires),
        ]
    };
    table(&["id", "user", "name", "for", "files", "created", "expires"], tokens.iter().map(row))
}
