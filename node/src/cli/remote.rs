//! The flags that send commands to a site on another machine.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::Certificate;
use reqwest::blocking::ClientBuilder;

use super::bearer;
use crate::config::SiteUrl;

#[derive(clap::Args)]
#[command(next_help_heading = "For a site on another machine")]
pub(super) struct Remote {
    /// Its API, such as https://north.example.org:7443
    #[arg(long, global = true, env = "INTERTIE_URL", value_name = "URL")]
    pub(super) url: Option<SiteUrl>,
    /// Holds your token [default: the variable INTERTIE_TOKEN, or else your WLCG bearer token]
    #[arg(long, global = true, env = "INTERTIE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The only certificates to trust, as PEM, such as the site's api.pem [default: the system's]
    #[arg(long, global = true, env = "INTERTIE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

impl Remote {
    pub(super) fn token(&self) -> Result<String> {
        let own = match &self.token_file {
            Some(path) => Some(bearer::read(path)?.with_context(|| format!("{} is empty", path.display()))?),
            None => bearer::from_variable("INTERTIE_TOKEN"),
        };
        let remedy =
            "make one there with `intertie token create`, and pass --token-file or set INTERTIE_TOKEN";
        let token = own.map_or_else(bearer::discover, |own| Ok(Some(own)))?;
        token.with_context(|| format!("a site on another machine needs a token; {remedy}"))
    }

    pub(super) fn configure(&self, http: ClientBuilder) -> Result<ClientBuilder> {
        // The site closes a connection that has been idle for twice as long.
        let http = http.connect_timeout(Duration::from_secs(10)).pool_idle_timeout(Duration::from_secs(10));
        let Some(path) = &self.ca_file else { return Ok(http) };
        let read = || {
            let text = std::fs::read_to_string(path)?;
            let roots = Certificate::from_pem_bundle(text.trim_start_matches('\u{feff}').as_bytes())?;
            ensure!(!roots.is_empty(), "it holds none in PEM");
            Ok(roots)
        };
        let roots = read().with_context(|| format!("cannot read certificates from {}", path.display()))?;
        Ok(roots.into_iter().fold(http.tls_built_in_root_certs(false), ClientBuilder::add_root_certificate))
    }
}
