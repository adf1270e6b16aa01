//! The JSON documents of an image, as far as Intertie needs them.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use intertie_protocol::Hash;
use serde::Deserialize;
use serde::de::DeserializeOwned;

const LARGEST: u64 = 16 << 20;
/// The annotation that holds a tag in an OCI folder.
const TAG: &str = "org.opencontainers.image.ref.name";

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(pub(crate) Hash);

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let hash = text.strip_prefix("sha256:").and_then(|digits| digits.parse().ok());
        hash.map(Self).context("a digest is `sha256:` and 64 hexadecimal digits")
    }
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}

/// Gives the document with its hash, which must be the `wanted` one if there is that.
pub(crate) fn read_document<T: DeserializeOwned>(
    from: impl Read,
    wanted: Option<Digest>,
) -> Result<(T, Hash)> {
    let mut bytes = Vec::new();
    from.take(LARGEST + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST, "a document is larger than 16M");
    let hash = Hash::of(&bytes);
    ensure!(wanted.is_none_or(|wanted| wanted.0 == hash), "a document does not match its digest");
    Ok((serde_json::from_slice(&bytes).context("a document is not that of an image")?, hash))
}

#[derive(Deserialize)]
pub(crate) struct Platform {
    pub(crate) os: String,
    architecture: String,
}

impl Platform {
    pub(crate) fn architecture(&self) -> &str {
        match self.architecture.as_str() {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            "386" => "x86",
            "ppc64le" => "powerpc64",
            "loong64" => "loongarch64",
            other => other,
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct Descriptor {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

/// The manifest of one image, or an index of several.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub(crate) config: Option<Descriptor>,
    #[serde(default)]
    pub(crate) layers: Vec<Descriptor>,
    manifests: Option<Vec<Descriptor>>,
}

impl Manifest {
    /// Narrows the index of an OCI folder to one tag. None need be named if there is only one.
    pub(crate) fn with_tag(mut self, wanted: Option<&str>) -> Result<Self> {
        let tag_of = |one: &Descriptor| one.annotations.as_ref()?.get(TAG).cloned();
        let all = self.manifests.get_or_insert_default();
        let tags: std::collections::BTreeSet<_> = all.iter().filter_map(tag_of).collect();
        all.retain(|one| wanted.map_or(tags.len() < 2, |wanted| tag_of(one).as_deref() == Some(wanted)));
        ensure!(
            !all.is_empty(),
            "name one of its tags after a colon: {:?}",
            Vec::from_iter(tags.iter().take(20))
        );
        Ok(self)
    }

    /// Of an index, the image for this machine's architecture, or else the first for Linux.
    pub(crate) fn choice(&self) -> Result<Digest> {
        let all = self.manifests.iter().flatten();
        let possible = all.filter(|one| one.platform.as_ref().is_none_or(|platform| platform.os == "linux"));
        let is_other = |one: &&Descriptor| {
            one.platform.as_ref().is_none_or(|its| its.architecture() != std::env::consts::ARCH)
        };
        possible.min_by_key(is_other).map(|one| one.digest).ok_or_else(|| {
            anyhow!("it has no image for Linux, in the format of OCI or of Docker 1.10 and later")
        })
    }
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    pub(crate) platform: Platform,
    pub(crate) config: Option<Settings>,
    pub(crate) rootfs: Layers,
}

#[derive(Deserialize)]
pub(crate) struct Layers {
    pub(crate) diff_ids: Vec<Digest>,
}

/// How an image wants to be run.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    env: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    working_dir: Option<String>,
}

impl Settings {
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.env.iter().flatten().filter_map(|line| line.split_once('=')).filter(|(name, _)| !name.is_empty())
    }

    pub fn entry_point(&self) -> &[String] {
        self.entrypoint.as_deref().unwrap_or_default()
    }

    /// The words that follow the entry point unless the user gives others.
    pub fn command(&self) -> &[String] {
        self.cmd.as_deref().unwrap_or_default()
    }

    /// Its working folder, if it names one.
    pub fn folder(&self) -> Option<&str> {
        self.working_dir.as_deref().filter(|folder| folder.starts_with('/') && *folder != "/")
    }
}
