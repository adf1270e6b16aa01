//! `[tes]` and `[[storage]]`: the places from which the site fetches for the tasks of GA4GH TES.

use std::ops::Range;
use std::path::{Path, PathBuf};

use reqwest::Url;
use serde::Deserialize;
use toml::Spanned;

use super::Typed;
use crate::location::Remote;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TesConfig {
    /// For callers as whom the site cannot act. Others pull what they could pull themselves.
    pub(crate) registries: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StorageConfig {
    pub(crate) url: Spanned<Typed<Remote>>,
    users: Vec<String>,
    #[serde(default)]
    pub(crate) write: bool,
    pub(crate) endpoint: Option<Spanned<Typed<Endpoint>>>,
    pub(crate) region: Option<String>,
    access_key: Option<String>,
    secret_file: Option<Spanned<PathBuf>>,
    #[serde(skip)]
    pub(crate) credentials: Option<rusty_s3::Credentials>,
}

/// The address of a server that speaks S3.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint(pub(crate) Url);

impl std::str::FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_loopback = |url: &Url| {
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
        };
        let url = Url::parse(text.trim())
            .ok()
            .filter(|url| url.scheme() == "https" || url.scheme() == "http" && is_loopback(url));
        url.map(Self).ok_or("write a URL such as \"https://s3.example.org\"; only a server on this machine may do without TLS".into())
    }
}

impl StorageConfig {
    pub(crate) fn is_for(&self, user: &str) -> bool {
        self.users.iter().any(|named| named == "*" || named == user)
    }

    pub(super) fn check(&self) -> Result<(), (Range<usize>, String)> {
        let is_bucket = matches!(self.url.get_ref().0, Remote::Bucket { .. });
        let has_keys =
            self.write || self.endpoint.is_some() || self.region.is_some() || self.access_key.is_some();
        let mistakes = [
            (
                is_bucket && self.endpoint.is_none(),
                "an s3:// place needs an `endpoint`, such as \"https://s3.example.org\"",
            ),
            (!is_bucket && has_keys, "an https:// place is only read, and takes only `url` and `users`"),
            (
                self.access_key.is_some() != self.secret_file.is_some(),
                "name both `access_key` and `secret_file`, or neither",
            ),
        ];
        mistakes
            .into_iter()
            .find(|(holds, _)| *holds)
            .map_or(Ok(()), |(_, cause)| Err((self.url.span(), cause.into())))
    }

    pub(super) fn read_secret(&mut self, site: &Path) -> Result<(), (Range<usize>, String)> {
        let Some((key, file)) = self.access_key.as_ref().zip(self.secret_file.as_ref()) else {
            return Ok(());
        };
        let read = || {
            let path = site.join(file.get_ref()).canonicalize()?;
            let is_hidden = path.starts_with(site.join("keys").canonicalize()?);
            anyhow::ensure!(
                is_hidden,
                "it lies where a guest or another user might read it; move it into keys/"
            );
            let secret = intertie_jobfile::read_text(&path)?;
            anyhow::ensure!(
                secret.split_whitespace().count() == 1,
                "it must hold the secret key and nothing else"
            );
            Ok(rusty_s3::Credentials::new(key.trim(), secret.trim()))
        };
        self.credentials =
            Some(read().map_err(|error| (file.span(), format!("cannot use this file: {error:#}")))?);
        Ok(())
    }
}
